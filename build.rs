//! Makes Cargo notice changes to the embedded library.

fn main() {
    println!("cargo::rerun-if-changed=recipes");
}
