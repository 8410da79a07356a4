//! The recipes and rules that are embedded in the binary.

use include_dir::{Dir, include_dir};

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/recipes");

/// One file of the library.
#[derive(Clone, Copy)]
pub struct File {
    /// Its name, without the extension.
    pub name: &'static str,
    /// Its text.
    pub text: &'static str,
}

impl File {
    /// The first line of its opening comment.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().and_then(|line| line.strip_prefix('#')).unwrap_or_default().trim()
    }
}

fn files(folder: Option<&'static Dir<'static>>) -> Vec<File> {
    let file = |file: &'static include_dir::File<'static>| {
        Some(File { name: file.path().file_stem()?.to_str()?, text: file.contents_utf8()? })
    };
    let mut files: Vec<File> = folder.into_iter().flat_map(Dir::files).filter_map(file).collect();
    files.sort_by_key(|file| file.name);
    files
}

/// The recipes, by name.
pub fn recipes() -> Vec<File> {
    files(Some(&FILES))
}

/// The rules, by name.
pub fn rules() -> Vec<File> {
    files(FILES.get_dir("rules"))
}

/// The functions and tables that every rule can use.
pub fn functions() -> File {
    files(FILES.get_dir("shared"))[0]
}
