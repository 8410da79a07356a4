//! Applies a recipe to a model: the settings and the variant that each parameter gets.

mod explain;
pub mod settings;
pub mod spec;

use std::collections::HashMap;

use self::spec::ParamSpec;
use super::config::Config;
use super::config::groups::{Block, Choice, Group};
use super::config::host::Host;
use super::config::hypers::Bound;
use super::config::tables::Storage;
use super::text::limits;
use crate::Result;
use crate::compiler::ir::{DType, Format, Level};
use crate::error::bail;

/// Tensors smaller than this keep fp32 state under `state = "int8"`, as do vectors.
const MIN_QUANTISED: usize = 4096;

/// All that decides which code a tensor needs. Each class becomes one variant of the program.
#[derive(Clone, Debug)]
pub struct Class {
    pub bound: Bound,
    pub block: Level,
    pub param: Format,
    pub grad: DType,
    pub storage: Storage,
    pub resets: bool,
}

impl Class {
    /// The position of this class in a list, which it joins if it is new.
    fn position_in(self, classes: &mut Vec<Self>) -> usize {
        let key = |class: &Self| (class.block, class.param, class.grad, class.storage, class.resets);
        classes.iter().position(|old| key(old) == key(&self) && old.bound.same_code(&self.bound)).unwrap_or_else(|| {
            classes.push(self);
            classes.len() - 1
        })
    }
}

/// A parameter that is trained.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    /// Its position among all parameters, frozen ones included.
    pub position: usize,
    pub name: String,
    pub spec: ParamSpec,
    pub variant: usize,
    /// Its entry of [`Binding::choices`].
    pub choice: usize,
    /// How many blocks it has.
    pub blocks: usize,
}

impl Tensor {
    /// How many items of a level it has: this rank's elements, and all of any coarser level.
    pub fn items(&self, level: Level) -> usize {
        match level {
            Level::Element => self.spec.elements(),
            Level::Row => self.spec.rows(),
            Level::Block => self.blocks,
            _ => 1,
        }
    }
}

/// A recipe applied to a model.
#[derive(Clone, Debug, Default)]
pub struct Binding {
    /// One for each variant. The first group's first tensor has the first class and the first choice.
    pub classes: Vec<Class>,
    pub choices: Vec<Choice>,
    pub tensors: Vec<Tensor>,
    pub warnings: Vec<String>,
}

impl Binding {
    pub fn new(recipe: &Config, specs: &[ParamSpec], head_dim: Option<usize>) -> Result<Self> {
        let (choices, chosen) = choose(recipe, specs)?;
        let mut binding = Self::default();
        let mut trained: Vec<Option<usize>> = vec![None; choices.len()];
        let mut order = indices(&chosen, |&choice| !choices[choice].frozen);
        order.sort_by_key(|&position| specs[position].group);
        for position in order {
            let choice = *trained[chosen[position]].get_or_insert_with(|| {
                binding.choices.push(choices[chosen[position]].clone());
                binding.choices.len() - 1
            });
            binding.add(recipe, &specs[position], position, choice, head_dim)?;
        }
        binding.tensors.sort_by_key(|tensor| tensor.position);
        binding.check(recipe, specs.len())?;
        let dtypes: Vec<_> = binding.tensors.iter().map(|tensor| (tensor.spec.dtype, tensor.spec.grad)).collect();
        binding.warnings = recipe.warnings_for(&dtypes);
        for warning in binding.choices.iter().flat_map(|choice| &choice.bound.warnings) {
            if !binding.warnings.contains(warning) {
                binding.warnings.push(warning.clone());
            }
        }
        let is_idle = |group: &&Group| !specs.iter().any(|spec| group.selects(&spec.names, spec.shape.len()));
        for group in recipe.groups.iter().filter(|_| !recipe.is_from_library()).filter(is_idle) {
            let shown = group.to_json();
            binding.warnings.push(format!("this [[group]] matches no parameter, and so does nothing: {shown}"));
        }
        if specs.iter().any(|spec| spec.names.is_empty()) && !recipe.base.rule.defaults.is_empty() {
            let rule = recipe.base.rule.name.text();
            binding.warnings.push(format!("`{rule}` chooses settings by name, and some parameters have no name"));
        }
        Ok(binding)
    }

    fn add(
        &mut self,
        recipe: &Config,
        spec: &ParamSpec,
        position: usize,
        choice: usize,
        head_dim: Option<usize>,
    ) -> Result<()> {
        let name = spec.label(position);
        let Choice { bound, storage, block: (block, asked), .. } = &self.choices[choice];
        let rows = match (*block, head_dim) {
            (Block::Rows(_) | Block::Head, _) if spec.shape.len() < 2 => 1,
            (Block::Rows(rows), _) => rows as usize,
            (Block::Head, Some(rows @ 1..)) => rows,
            (Block::Head, _) => {
                let message = format!("`{name}` is cut into heads, whose size is not known");
                return Err(asked.error(message, "pass `head_dim` when making the optimizer"));
            }
            (Block::Tensor | Block::Element, _) => 1,
        };
        if !spec.rows().is_multiple_of(rows) {
            let message = format!("blocks of {rows} rows do not divide `{name}`, which has {}", spec.rows());
            return Err(asked.error(message, "give it another `block` in a [[group]]"));
        }
        let quantises = spec.shape.len() > 1 && spec.all_elements() >= MIN_QUANTISED;
        let class = Class {
            bound: bound.clone(),
            block: level(*block),
            param: recipe.precision.master.format(spec.dtype),
            grad: spec.grad,
            storage: if *storage == Storage::Int8 && !quantises { Storage::F32 } else { *storage },
            resets: recipe.reset.as_ref().is_some_and(|r| r.globs.as_ref().is_none_or(|g| g.matches(&spec.names))),
        };
        let variant = class.position_in(&mut self.classes);
        self.tensors.push(Tensor { position, name, spec: spec.clone(), variant, choice, blocks: spec.rows() / rows });
        Ok(())
    }

    fn check(&self, recipe: &Config, parameters: usize) -> Result<()> {
        if self.tensors.is_empty() {
            let why = if parameters == 0 { "none was given" } else { "the recipe's groups freeze them all" };
            bail!(Parameter, "there is no trainable parameter: {why}");
        }
        if let Some(globs) = recipe.reset.as_ref().and_then(|reset| reset.globs.as_ref())
            && !self.classes.iter().any(|class| class.resets)
        {
            let hint = format!("a glob must match a whole name, such as `{}`", self.tensors[0].name);
            return Err(globs.span.error("this reset matches no trained parameter", hint));
        }
        let bounds = self.choices.iter().map(|choice| &choice.bound).chain(&recipe.clip).chain(&recipe.schedule);
        bounds.into_iter().try_for_each(Bound::require_complete)
    }
}

/// The distinct sets of rule and settings that these parameters get, and the index of each parameter's.
pub fn choose(recipe: &Config, specs: &[ParamSpec]) -> Result<(Vec<Choice>, Vec<usize>)> {
    check_specs(recipe, specs)?;
    let (mut choices, mut chosen, mut known) = (Vec::new(), Vec::new(), HashMap::new());
    for spec in specs {
        let selected = indices(&recipe.groups, |group| group.selects(&spec.names, spec.shape.len()));
        let groups: Vec<&Group> = selected.iter().map(|&group| &recipe.groups[group]).collect();
        let defaults = indices(&recipe.base.rule(&groups).defaults, |default| default.globs.matches(&spec.names));
        let key = (selected, defaults, spec.group);
        if !known.contains_key(&key) {
            known.insert(key.clone(), choices.len());
            choices.push(recipe.base.choose(&groups, &key.1, recipe.steps(), recipe.host(), spec.group)?);
        }
        chosen.push(known[&key]);
    }
    Ok((choices, chosen))
}

fn indices<T>(items: &[T], keep: impl Fn(&T) -> bool) -> Vec<usize> {
    (0..items.len()).filter(|&index| keep(&items[index])).collect()
}

fn level(block: Block) -> Level {
    match block {
        Block::Tensor => Level::Tensor,
        Block::Rows(1) => Level::Row,
        Block::Head | Block::Rows(_) => Level::Block,
        Block::Element => Level::Element,
    }
}

fn check_specs(recipe: &Config, specs: &[ParamSpec]) -> Result<()> {
    let mut seen = HashMap::new();
    let mut globs = recipe.groups.iter().map(|group| &group.globs).chain(recipe.reset.iter().map(|reset| &reset.globs));
    let globs = globs.find_map(Option::as_ref);
    for (position, spec) in specs.iter().enumerate() {
        let name = spec.label(position);
        if let Some(globs) = globs.filter(|_| spec.names.is_empty()) {
            return Err(globs
                .span
                .error(format!("`match` needs names, and parameter {name} has none"), "name the parameters"));
        }
        spec.check(&name)?;
        let mut names = spec.names.iter().filter(|_| spec.label.is_none()).chain([&name]);
        if let Some(name) = names.find(|&name| *seen.entry(name.clone()).or_insert(position) != position) {
            bail!(
                Parameter,
                "two parameters are called `{name}`; list a tied weight once, with `alias` for its other names"
            );
        }
    }
    Ok(())
}

/// The classes that a model of the recipe's own type may need: for the optimizer alone and with each
/// group, one for each of the rule's defaults by name. The first is that of a plain matrix.
pub fn foreseen(recipe: &Config) -> Result<Vec<Class>> {
    let mut classes = Vec::new();
    for groups in [vec![]].into_iter().chain(recipe.groups.iter().map(|group| vec![group])) {
        let defaults = (0..recipe.base.rule(&groups).defaults.len()).map(|default| vec![default]);
        for defaults in [vec![]].into_iter().chain(defaults) {
            let Choice { bound, storage, block, .. } =
                recipe.base.choose(&groups, &defaults, recipe.steps(), &Host::default(), 0)?;
            let (param, grad) = (recipe.precision.master.format(recipe.precision.dtype), recipe.precision.dtype);
            let class = Class { bound, block: level(block.0), param, grad, storage, resets: recipe.reset.is_some() };
            class.clone().position_in(&mut classes);
            if storage == Storage::Int8 {
                Class { storage: Storage::F32, ..class }.position_in(&mut classes);
            }
            limits::VARIANTS.check(classes.len(), groups.first().map_or(&block.1, |group| &group.header))?;
        }
    }
    Ok(classes)
}
