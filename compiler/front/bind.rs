//! Applies a recipe to a model: the settings and the variant that each parameter gets.

use std::collections::HashMap;

use super::groups::{Block, Choice, Group};
use super::hypers::Bound;
use super::recipe::Recipe;
use super::tables::Storage;
use crate::Result;
use crate::compiler::ir::{DType, Format, Level};
use crate::error::bail;

/// Tensors smaller than this keep fp32 state under `state = "int8"`, as do vectors.
const MIN_QUANTISED: usize = 4096;

/// A parameter's name, shape and type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParamSpec {
    pub(crate) names: Vec<String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) grad: DType,
}

impl ParamSpec {
    /// A dense row-major parameter whose gradient has the same type. An empty name is no name.
    pub fn new(name: impl Into<String>, shape: &[usize], dtype: DType) -> Self {
        let names = Some(name.into()).filter(|name| !name.is_empty());
        Self { names: names.into_iter().collect(), shape: shape.to_vec(), dtype, grad: dtype }
    }

    /// Sets the type of its gradient.
    #[must_use]
    pub fn grad_dtype(mut self, dtype: DType) -> Self {
        self.grad = dtype;
        self
    }

    /// Adds another name that globs can match. A tied weight is listed once, with all its names.
    #[must_use]
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.names.push(name.into());
        self
    }

    /// Its first name, or else its position among the parameters.
    pub(crate) fn label(&self, position: usize) -> String {
        self.names.first().cloned().unwrap_or_else(|| format!("#{position}"))
    }

    /// How many elements it has.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many rows it has. A vector is one row, and an empty tensor has none.
    pub(crate) fn rows(&self) -> usize {
        if self.shape.len() < 2 || self.elements() == 0 { self.elements().min(1) } else { self.shape[0] }
    }
}

/// What decides the code for a tensor.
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
    /// How many items of a level it has.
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
    /// One for each variant. The first tensor has the first class and the first choice.
    pub classes: Vec<Class>,
    pub choices: Vec<Choice>,
    pub tensors: Vec<Tensor>,
    pub warnings: Vec<String>,
}

impl Binding {
    pub fn new(recipe: &Recipe, specs: &[ParamSpec], head_dim: Option<usize>) -> Result<Self> {
        check_specs(recipe, specs)?;
        let mut binding = Self::default();
        let mut matched = vec![false; recipe.groups.len()];
        let mut known: HashMap<(Vec<usize>, Vec<usize>), Option<usize>> = HashMap::new();
        for (position, spec) in specs.iter().enumerate() {
            let selected = indices(&recipe.groups, |group| group.selects(&spec.names, spec.shape.len()));
            selected.iter().for_each(|&group| matched[group] = true);
            let groups: Vec<&Group> = selected.iter().map(|&group| &recipe.groups[group]).collect();
            let defaults = indices(&recipe.base.rule(&groups).defaults, |default| default.globs.matches(&spec.names));
            let key = (selected, defaults);
            if !known.contains_key(&key) {
                let choice = Some(recipe.base.choose(&groups, &key.1, recipe.steps())?).filter(|choice| !choice.frozen);
                known.insert(key.clone(), choice.is_some().then_some(binding.choices.len()));
                binding.choices.extend(choice);
            }
            if let Some(choice) = known[&key] {
                binding.add(recipe, spec, position, choice, head_dim)?;
            }
        }
        binding.check(recipe, specs.len())?;
        let dtypes: Vec<_> = binding.tensors.iter().map(|tensor| (tensor.spec.dtype, tensor.spec.grad)).collect();
        binding.warnings = recipe.warnings_for(&dtypes);
        for group in indices(&matched, |matched| !matched && !recipe.is_from_library()) {
            let shown = recipe.groups[group].to_json();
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
        recipe: &Recipe,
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
        let quantises = spec.shape.len() > 1 && spec.elements() >= MIN_QUANTISED;
        let class = Class {
            bound: bound.clone(),
            block: level(*block),
            param: recipe.precision.format(spec.dtype),
            grad: spec.grad,
            storage: if *storage == Storage::Int8 && !quantises { Storage::F32 } else { *storage },
            resets: recipe.reset.as_ref().is_some_and(|r| r.globs.as_ref().is_none_or(|g| g.matches(&spec.names))),
        };
        let variant = class.position_in(&mut self.classes);
        self.tensors.push(Tensor { position, name, spec: spec.clone(), variant, choice, blocks: spec.rows() / rows });
        Ok(())
    }

    fn check(&self, recipe: &Recipe, parameters: usize) -> Result<()> {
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

fn check_specs(recipe: &Recipe, specs: &[ParamSpec]) -> Result<()> {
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
        let elements = spec.shape.iter().try_fold(1_usize, |product, &extent| product.checked_mul(extent.max(1)));
        if elements.is_none_or(|elements| elements as u64 > 1 << 40) {
            bail!(Parameter, "`{name}` has the shape {:?}, and a tensor may have 2^40 elements", spec.shape);
        }
        let mut names = spec.names.iter().chain([&name]);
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
pub fn foreseen(recipe: &Recipe) -> Result<Vec<Class>> {
    let mut classes = Vec::new();
    for groups in [vec![]].into_iter().chain(recipe.groups.iter().map(|group| vec![group])) {
        let defaults = (0..recipe.base.rule(&groups).defaults.len()).map(|default| vec![default]);
        for defaults in [vec![]].into_iter().chain(defaults) {
            let Choice { bound, storage, block, .. } = recipe.base.choose(&groups, &defaults, recipe.steps())?;
            let (param, grad) = (recipe.precision.format(recipe.dtype()), recipe.dtype());
            let class = Class { bound, block: level(block.0), param, grad, storage, resets: recipe.reset.is_some() };
            class.clone().position_in(&mut classes);
            if storage == Storage::Int8 {
                Class { storage: Storage::F32, ..class }.position_in(&mut classes);
            }
        }
    }
    Ok(classes)
}
