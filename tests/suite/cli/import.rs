//! `recipe import`

use recipe::Recipe;
use serde_json::{Value, json};

use crate::harness::{Backend, near, tensors};
use crate::sandbox::CliSandbox;

fn import(config: &str) -> Value {
    let sandbox = CliSandbox::new();
    sandbox.write("ds.json", config);
    let found = sandbox.json("import ds.json");
    sandbox.write("r.toml", &sandbox.run("import ds.json").exits(0).stdout);
    assert_eq!(sandbox.json("check r.toml")["recipe"], found["recipe"]);
    found
}

#[test]
fn keys_have_deepspeeds_meanings() {
    let found = import(
        r#"{
            // As people write it.
            "optimizer": {"type": "Adam", "params": {"lr": 3e-5, "betas": [0.8, 0.99], "bias_correction": false}},
            "fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 32, "loss_scale_window": 500},
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
            "gradient_clipping": 0.5, "odd\nkey = 1": 2,
        }"#,
    );
    let recipe = &found["recipe"];
    let optimizer = json!({ "rule": "adamw", "lr": 3e-5, "beta1": 0.8, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0 });
    assert_eq!(recipe["optimizer"], optimizer);
    let scaler = ["init", "growth_interval", "hysteresis"].map(|key| recipe["scaler"][key].as_f64().unwrap());
    assert_eq!(scaler, [2f64.powi(32), 500.0, 2.0]);
    assert_eq!([&recipe["clip"]["max_norm"], &recipe["step"]["offload"]], [&json!(0.5), &json!(true)]);
    assert_eq!(found["unused"], json!(["odd\nkey = 1", "optimizer.params.bias_correction", "zero_optimization.stage"]));

    let recipe = &import(
        r#"{"optimizer": {"type": "adam", "params": {"adam_w_mode": false}}, "gradient_clipping": 0,
            "fp16": {"enabled": true, "loss_scale": 128}}"#,
    )["recipe"];
    assert_eq!([&recipe["optimizer"]["rule"], &recipe["clip"]], [&json!("adam"), &json!(false)]);
    assert!(["init", "cap", "floor"].iter().all(|key| recipe["scaler"][key] == 128.0));
}

#[test]
fn each_auto_is_listed() {
    let found = import(
        r#"{"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}}, "bf16": {"enabled": "auto"},
            "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}}}"#,
    );
    assert_eq!((found["auto"].as_array().unwrap().len(), &found["unused"]), (5, &json!([])));
    assert!(found["text"].as_str().unwrap().contains("#   \"scheduler.params.total_num_steps\"\n"));
}

/// The rates are those that DeepSpeed 0.20.4's schedulers set.
#[test]
fn schedules_give_deepspeeds_rates() {
    let cases: [(&str, &str, [f64; 7]); 3] = [
        ("WarmupLR", r#""warmup_min_lr": 0.1, "warmup_max_lr": 0.5"#, [0.1, 0.1, 0.3523719014, 0.5, 0.5, 0.5, 0.5]),
        (
            "WarmupDecayLR",
            r#""total_num_steps": 7, "warmup_type": "linear""#,
            [0.0, 0.0, 0.0003333333333, 0.0006666666667, 0.001, 0.00075, 0.0005],
        ),
        (
            "WarmupCosineLR",
            r#""total_num_steps": 7, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.1"#,
            [0.0, 1.0, 1.630929754, 2.0, 1.736396103, 1.1, 0.4636038969],
        ),
    ];
    for (kind, params, rates) in cases {
        let found = import(&format!(
            r#"{{"optimizer": {{"type": "SGD", "params": {{"lr": 2}}}},
                "scheduler": {{"type": "{kind}", "params": {{"warmup_num_steps": 3, {params}}}}}}}"#
        ));
        let recipe = Recipe::parse(found["text"].as_str().unwrap()).unwrap();
        let mut model = Backend::Cpu.model(&recipe, &tensors(recipe.dtype(), &[&[1]]));
        rates.into_iter().for_each(|rate| near(model.step(&[&[1.0]]).lr, rate));
    }
}

#[test]
fn what_cannot_be_imported_is_named() {
    let sandbox = CliSandbox::new();
    for (config, words) in [
        ("[1, 2]", "is no DeepSpeed config"),
        (r#"{"fp16": {"#, "is no DeepSpeed config"),
        (r#"{"optimizer": {"type": "OneBitAdam"}}"#, "onebitadam"),
        (r#"{"optimizer": {"type": "Adam", "params": {"lr": -1}}}"#, "`lr` cannot be -1"),
        (r#"{"fp16": {"enabled": true}, "bf16": {"enabled": true}}"#, "both fp16 and bf16"),
    ] {
        sandbox.write("ds.json", config);
        sandbox.run("import ds.json").exits(2).says(words);
    }
}
