//! The memory plan of `recipe check`.

use crate::sandbox::CliSandbox;

#[test]
fn each_mode_has_its_bytes_for_each_parameter() {
    let cases = [
        ("adam_bf16", 14.0, 0.0),
        ("adam_bf16 --set clip=false --set step.release=true", 12.0, 0.0),
        ("adam_offload_bf16", 4.0, 14.0),
        ("adam_offload_bf16 --set step.eager=true", 4.0, 16.0),
        ("adam_offload_bf16 --set step.eager=true --set step.release=true", 2.0, 16.0),
    ];
    for (recipe, device, host) in cases {
        let found = CliSandbox::new().json(&format!("check {recipe} --parameters 7e9"));
        for (part, parameters) in [(&found["plan"], 1.0), (&found["memory"], 7e9)] {
            let bytes = ["device_bytes", "host_bytes"].map(|key| part[key].as_f64().unwrap() / parameters);
            assert_eq!(bytes, [device, host], "{recipe}");
        }
    }
}

#[test]
fn a_size_is_read_as_people_write_it() {
    let sandbox = CliSandbox::new();
    for size in ["1.5e9", "1.5B", "1500m", "1_500_000_000"] {
        sandbox
            .run(&format!("check adam_offload_bf16 --parameters {size}"))
            .exits(0)
            .prints("6.0 GB")
            .prints("21.0 GB");
    }
    for size in ["0", "1.5", "nan", "1e99", "7GB", "1,5B"] {
        sandbox.run(&format!("check adam_bf16 --parameters {size}")).exits(2).says("such as 7e9 or 7B");
    }
    sandbox.run("check adam_bf16 --parameters 7e9 --lora 8").exits(2).says("--lora");
}
