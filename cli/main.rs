//! The `recipe` command.

fn main() -> std::process::ExitCode {
    recipe::internal::main(std::env::args_os()).into()
}
