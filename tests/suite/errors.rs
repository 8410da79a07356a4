//! Each file in `tests/errors` is a wrong recipe, with its message beside it. To add a case, add a file
//! and run this test with `INSTA_UPDATE=always`.

use recipe::{DType, ErrorKind, Optimizer, ParamSpec, Recipe};

#[test]
fn every_wrong_recipe_has_its_message() {
    let specs = [ParamSpec::new("q_proj.weight", &[6, 4], DType::F32)];
    let paths: Vec<_> = glob::glob("tests/errors/*.toml").unwrap().flatten().collect();
    assert!(paths.len() > 50);
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("../errors");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    for path in paths {
        let built = Recipe::load(&path).and_then(|recipe| Optimizer::builder(&recipe).build(&specs));
        let error = built.expect_err(&path.to_string_lossy());
        assert_eq!(error.kind(), ErrorKind::Recipe, "{error}");
        let name = path.file_stem().unwrap().to_str().unwrap();
        assert!(error.to_string().contains("help: "), "{name} has no hint: {error}");
        settings.bind(|| insta::assert_snapshot!(name, error.to_string()));
    }
}
