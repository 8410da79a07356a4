//! Applies a recipe to a model: the settings and the variant that each parameter gets.

mod explain;
pub mod settings;
pub mod spec;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use self::spec::ParamSpec;
use super::config::Config;
use super::config::groups::{Block, Choice, Group};
use super::config::host::Host;
use super::config::hypers::Bound;
use super::config::tables::{Storage, View};
use super::rule::ast::NamedDefault;
use super::rule::inline::may_use;
use super::text::limits;
use super::text::span::Span;
use crate::Result;
use crate::compiler::ir::{DType, Format, GROUP, Level};
use crate::error::bail;

/// Tensors smaller than this keep fp32 state in place of a grouped format, as do vectors.
const MIN_QUANTISED: usize = 4096;

/// All that decides which code a tensor needs. Each class becomes one variant of the program.
#[derive(Clone, Debug)]
pub struct Class {
    pub bound: Bound,
    /// The levels that `block` and `row` mean.
    pub block: Level,
    pub row: Level,
    /// False for vectors and scalars, if a rule can tell them from matrices.
    pub is_matrix: bool,
    /// Whether a tensor's blocks differ in their rows.
    pub is_uneven: bool,
    /// The name of its first tensor, if it is a model's.
    pub example: Option<String>,
    pub param: Format,
    pub grad: DType,
    pub storage: Storage,
    pub resets: bool,
    /// Whether the recipe's clip rule, if it has one, sees it.
    pub is_clipped: bool,
}

impl Class {
    /// The position of this class in a list, which it joins if it is new.
    fn position_in(self, classes: &mut Vec<Self>) -> usize {
        let key = |&Self { block, row, is_matrix, is_uneven, param, grad, storage, resets, is_clipped, .. }: &Self| {
            (block, row, is_matrix, is_uneven, param, grad, storage, resets, is_clipped)
        };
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
    /// The rows of its first blocks, which the others repeat.
    pub block_rows: Vec<usize>,
}

impl Tensor {
    /// How many items of a level it has: this rank's elements, and all of any coarser level.
    pub fn items(&self, level: Level) -> usize {
        match level {
            Level::Element => self.spec.elements(),
            Level::Row => self.spec.rows(),
            Level::Block => self.spec.rows() / self.block_rows.iter().sum::<usize>() * self.block_rows.len(),
            Level::Column => self.items(Level::Block) * self.spec.row_length(),
            _ => 1,
        }
    }

    /// The rows of each block.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.block_rows.iter().cycle().take(self.items(Level::Block)).scan(0, |end, rows| {
            *end += rows;
            Some(*end - rows..*end)
        })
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
        if specs.iter().any(|spec| spec.names.is_empty())
            && recipe.base.rule.defaults.iter().any(|default| default.globs.is_some())
        {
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
        let Choice { bound, storage, block: (block, asked), view, .. } = &self.choices[choice];
        let spec = ParamSpec { is_stack: *view == View::Stack && spec.shape.len() > 2, ..spec.clone() };
        let block_rows = block_rows(&spec, &name, block, asked, head_dim)?;
        // A stack of single numbers, such as the kernels of a 1 by 1 convolution, needs no items above its elements.
        let is_pointwise = spec.is_stack && spec.shape.ends_with(&[1, 1]);
        // A stack's codes are grouped as a flat tensor's are, which takes rows of whole groups.
        let has_groups = !spec.is_stack || spec.row_length().is_multiple_of(GROUP);
        let quantises = spec.shape.len() > 1 && spec.all_elements() >= MIN_QUANTISED && has_groups;
        let class = Class {
            bound: bound.clone(),
            block: match level(block) {
                _ if is_pointwise => Level::Element,
                Level::Tensor if spec.is_stack => Level::Block,
                level => level,
            },
            row: if is_pointwise { Level::Element } else { Level::Row },
            is_matrix: spec.shape.len() > 1 || !uses(recipe, bound, &["is_matrix", "column", "@"]),
            is_uneven: block_rows.iter().any(|&rows| rows != block_rows[0]),
            example: Some(name.clone()),
            is_clipped: self.choices[choice].is_clipped,
            param: recipe.precision.master.format(spec.dtype),
            grad: spec.grad,
            storage: if quantises { *storage } else { storage.ungrouped() },
            resets: recipe.reset.as_ref().is_some_and(|r| r.globs.as_ref().is_none_or(|g| g.matches(&spec.names))),
        };
        let variant = class.position_in(&mut self.classes);
        self.tensors.push(Tensor { position, name, spec, variant, choice, block_rows });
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
        for rule in recipe.rules() {
            let mut uses = self.choices.iter().map(|choice| &choice.bound).filter(|own| Arc::ptr_eq(&own.rule, rule));
            if let Some((hyper, [a, b])) = uses.next().and_then(|first| uses.find_map(|own| first.differs_per_run(own)))
            {
                let message = format!("`{}` is {a} for some parameters and {b} for others", hyper.name.text());
                return Err(hyper.name.error(message, "it is `per run`, so give every group the same value"));
            }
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
        let matches = |default: &NamedDefault| default.globs.as_ref().is_none_or(|globs| globs.matches(&spec.names));
        let defaults = indices(&recipe.base.rule(&groups).defaults, matches);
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

/// Whether the clip rule or an optimizer may use one of these words.
fn uses(recipe: &Config, optimizer: &Bound, words: &[&str]) -> bool {
    recipe.clip.iter().chain([optimizer]).any(|bound| may_use(&bound.rule, words))
}

/// See [`Tensor::block_rows`]. In a stack, each matrix is cut in the same way.
fn block_rows(
    spec: &ParamSpec,
    name: &str,
    block: &Block,
    asked: &Span,
    head_dim: Option<usize>,
) -> Result<Vec<usize>> {
    let all = if spec.is_stack && spec.rows() > 0 { spec.shape[spec.shape.len() - 2] } else { spec.rows() };
    let refuse = |what: String| {
        asked.error(format!("{what} `{name}`, which has {all}"), "give it another `block` in a [[group]]")
    };
    let rows = match (block, head_dim) {
        _ if spec.shape.len() < 2 => 1,
        (Block::Listed(rows), _) if rows.iter().sum::<u64>() == all as u64 => {
            return Ok(rows.iter().map(|&rows| rows as usize).collect());
        }
        (Block::Listed(rows), _) if all > 0 => {
            return Err(refuse(format!("blocks of {rows:?} rows do not add up to those of")));
        }
        (&Block::Rows(rows), _) => rows as usize,
        (Block::Head, Some(rows @ 1..)) => rows,
        (Block::Head, _) => {
            let message = format!("`{name}` is cut into heads, whose size is not known");
            return Err(asked.error(message, "pass `head_dim` when making the optimizer"));
        }
        (Block::Tensor | Block::Element | Block::Listed(_), _) => all.max(1),
    };
    if all.is_multiple_of(rows) { Ok(vec![rows]) } else { Err(refuse(format!("blocks of {rows} rows do not divide"))) }
}

fn level(block: &Block) -> Level {
    match block {
        Block::Tensor => Level::Tensor,
        Block::Rows(1) => Level::Row,
        Block::Head | Block::Rows(_) | Block::Listed(_) => Level::Block,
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
            let Choice { bound, storage, block, is_clipped, .. } =
                recipe.base.choose(&groups, &defaults, recipe.steps(), &Host::default(), 0)?;
            let (param, grad) = (recipe.precision.master.format(recipe.precision.dtype), recipe.precision.dtype);
            let class = Class {
                bound,
                block: level(&block.0),
                row: Level::Row,
                is_matrix: true,
                is_uneven: matches!(&block.0, Block::Listed(rows) if rows.iter().any(|&own| own != rows[0])),
                example: None,
                is_clipped,
                param,
                grad,
                storage,
                resets: recipe.reset.is_some(),
            };
            class.clone().position_in(&mut classes);
            let small = Class { storage: storage.ungrouped(), ..class };
            small.clone().position_in(&mut classes);
            if uses(recipe, &small.bound, &["is_matrix", "column"]) {
                Class { is_matrix: false, is_uneven: false, ..small }.position_in(&mut classes);
            }
            limits::VARIANTS.check(classes.len(), groups.first().map_or(&block.1, |group| &group.header))?;
        }
    }
    Ok(classes)
}
