//! The source tree is the one in `docs/architecture.md`, and its imports run one way.

use std::collections::BTreeMap;
use std::path::Path;

const PAGE: &str = include_str!("../../docs/architecture.md");

type Module = Vec<String>;

/// For each module whose parts the page lists, those parts in order. The crate's root is the empty path.
fn documented() -> BTreeMap<Module, Vec<String>> {
    let block = PAGE.split_once("```tree\n").unwrap().1.split_once("```").unwrap().0;
    let (mut tree, mut path) = (BTreeMap::<Module, Vec<String>>::new(), Module::new());
    for line in block.lines() {
        let name = line.split_whitespace().next().unwrap().trim_end_matches('/').trim_end_matches(".rs");
        path.truncate((line.len() - line.trim_start().len()) / 2);
        tree.entry(path.clone()).or_default().push(name.to_owned());
        path.push(name.to_owned());
    }
    tree
}

/// Each module of the library, with its code but for comments and unit tests.
fn modules() -> Vec<(Module, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = ["error.rs", "compiler/**/*.rs", "runtime/**/*.rs", "trainer/**/*.rs", "cli/**/*.rs"].map(|pattern| {
        glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(root.to_str().unwrap()))).unwrap().flatten()
    });
    let read = |file: std::path::PathBuf| {
        let parts = file.strip_prefix(root).unwrap().with_extension("");
        let module = parts.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod").collect();
        let text = std::fs::read_to_string(file).unwrap();
        let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
        (module, lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"))
    };
    files.into_iter().flatten().map(read).collect()
}

/// The paths into the crate that a module's code names.
fn imports(module: &[String], code: &str) -> Vec<Module> {
    let is_in_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    let starts = ["crate::", "super::"].into_iter().flat_map(|word| code.match_indices(word));
    let mut found = Vec::new();
    for (at, _) in starts.filter(|&(at, _)| !code[..at].ends_with(is_in_path)) {
        let (stem, rest) = code[at..].split_at(code[at..].find(|c| !is_in_path(c)).unwrap());
        let list = rest.strip_prefix('{').map_or("", |list| list.split_once('}').unwrap().0);
        for end in list.split(',').map(str::trim).filter(|end| list.is_empty() || !end.is_empty()) {
            let mut path = module.to_vec();
            for part in format!("{stem}{end}").split("::") {
                match part {
                    "crate" => path.clear(),
                    "super" => _ = path.pop(),
                    "self" => {}
                    name => path.push(name.to_owned()),
                }
            }
            found.push(path);
        }
    }
    found
}

/// Whether a module may not name this path, by the order of the two in the folder where they part.
fn is_backwards(tree: &BTreeMap<Module, Vec<String>>, module: &[String], import: &[String]) -> bool {
    let shared = module.iter().zip(import).take_while(|(a, b)| a == b).count();
    let (Some(order), Some(own), Some(other)) = (tree.get(&module[..shared]), module.get(shared), import.get(shared))
    else {
        return false;
    };
    // The root exports the error type, and else what the runtime and the compiler have. A folder's exports are for
    // those outside it.
    let home = match other.as_str() {
        "Error" | "ErrorKind" | "Result" if shared == 0 => "error",
        name if shared == 0 && name.starts_with(char::is_uppercase) => "runtime",
        name => name,
    };
    let place = |name: &str| order.iter().position(|entry| entry == name);
    own != "error" && (place(home).is_none() || place(home) >= place(own))
}

#[test]
fn the_page_lists_the_tree() {
    let modules = modules();
    for (folder, mut listed) in documented() {
        let inside = modules.iter().filter_map(|(module, _)| module.strip_prefix(&folder[..])?.first().cloned());
        listed.sort();
        assert_eq!(inside.collect::<std::collections::BTreeSet<_>>().into_iter().collect::<Vec<_>>(), listed);
    }
}

#[test]
fn imports_run_one_way() {
    let (tree, mut backwards) = (documented(), Vec::new());
    for (module, code) in modules() {
        let wrong = imports(&module, &code).into_iter().filter(|import| is_backwards(&tree, &module, import));
        backwards.extend(wrong.map(|import| format!("{} uses {}", module.join("::"), import.join("::"))));
    }
    assert_eq!(backwards, [""; 0]);
}

#[test]
fn an_import_the_other_way_is_noticed() {
    let (tree, module) = (documented(), ["runtime", "layout", "parts"].map(str::to_owned));
    let code = "use crate::runtime::{device, exec::Options};\nuse super::super::Stats;\nuse super::geometry;
        use crate::{Result, Optimizer};\ncrate::cli::main();";
    let wrong = imports(&module, code).into_iter().filter(|import| is_backwards(&tree, &module, import));
    let wrong: Vec<_> = wrong.map(|import| import.join("::")).collect();
    assert_eq!(wrong, ["runtime::exec::Options", "Optimizer", "cli::main", "runtime::Stats"]);
}
