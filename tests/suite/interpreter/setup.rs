//! A recipe and its model as plain data, which the interpreter reads and the compiler gets as TOML.

use recipe::{DType, ParamSpec};

use super::Level;

pub struct Setup {
    pub schedule: Option<String>,
    pub clip: Option<String>,
    pub optimizers: Vec<String>,
    /// For the tensors whose names start with `a`, with `b`, and so on.
    pub groups: Vec<Group>,
    pub reset: Option<Reset>,
    /// A loss scale that stays as it is.
    pub scale: Option<f64>,
    pub counts_attempts: bool,
    pub tensors: &'static [(&'static str, &'static [usize])],
}

pub struct Group {
    /// One of the optimizers.
    pub rule: usize,
    pub block: Level,
    /// The rows of each block, if that is [`Level::Block`]. A single number is repeated.
    pub rows: &'static [usize],
    pub is_stack: bool,
    pub lr_scale: f64,
    /// Hyperparameters, and the expressions that they are set to.
    pub given: Vec<(&'static str, &'static str)>,
}

#[derive(Clone)]
pub struct Reset {
    pub every: u64,
    /// What the names of its tensors start with.
    pub prefix: &'static str,
    pub restart_count: bool,
}

impl Setup {
    pub fn group(&self, tensor: usize) -> &Group {
        &self.groups[usize::from(self.tensors[tensor].0.as_bytes()[0] - b'a')]
    }

    pub fn specs(&self) -> Vec<ParamSpec> {
        self.tensors.iter().map(|&(name, shape)| ParamSpec::new(name, shape, DType::F32)).collect()
    }

    pub fn to_toml(&self) -> String {
        let mut toml = format!("step.clock = '{}'\n", if self.counts_attempts { "attempted" } else { "applied" });
        if let Some(scale) = self.scale {
            toml += &format!("scaler = {{ floor = {scale}, cap = {scale} }}\n");
        }
        if let Some(Reset { every, prefix, restart_count }) = &self.reset {
            toml += &format!("reset = {{ every = {every}, match = '{prefix}*', restart_count = {restart_count} }}\n");
        }
        let sources = [self.schedule.as_ref(), self.clip.as_ref(), self.optimizers.first()];
        for (table, source) in ["schedule", "clip", "optimizer"].into_iter().zip(sources) {
            toml.extend(source.map(|source| format!("{table}.source = '''\n{source}'''\n")));
        }
        for (Group { rule, block, rows, is_stack, lr_scale, given }, prefix) in self.groups.iter().zip('a'..) {
            let block = match block {
                Level::Block if rows.len() == 1 => format!("{{ rows = {} }}", rows[0]),
                Level::Block => format!("{{ rows = {rows:?} }}"),
                level => format!("'{level:?}'").to_lowercase(),
            };
            toml += &format!("[[group]]\nmatch = '{prefix}*'\nblock = {block}\nlr_scale = {lr_scale}\n");
            toml.extend(is_stack.then_some("view = 'stack'\n"));
            toml.extend(given.iter().map(|(name, value)| format!("{name} = '{value}'\n")));
            toml.extend((*rule > 0).then(|| format!("source = '''\n{}'''\n", self.optimizers[*rule])));
        }
        toml
    }
}
