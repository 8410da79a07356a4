//! `recipe completions` and `recipe schema`: what shells and editors need to help with typing.

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, print};
use crate::Result;
use crate::compiler::front;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

pub fn completions(args: &CompletionsArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "recipe", &mut script);
    print(String::from_utf8_lossy(&script).trim_end())
}

pub fn schema() -> Result<()> {
    print(&format!("{:#}", front::schema()?))
}
