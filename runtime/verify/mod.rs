//! Proves a recipe on a device, against the reference evaluator.
//!
//! Both take the same steps on a made-up model. After each, the reference takes over the device's
//! state, so that rounding does not pile up and the tolerance can stay tight.

pub mod compare;
pub mod synthetic;

use self::compare::Difference;
use self::synthetic::{SyntheticModel, random};
use super::device::Device;
use super::exec::{ExecutorKind, Options};
use super::optimizer::Optimizer;
use crate::Result;
use crate::compiler::front::{Binding, ParamSpec, Recipe, foreseen, lower};
use crate::compiler::ir::{DType, Fusion};
use crate::error::bail;

/// What is special about one step's gradients.
#[derive(Clone, Copy, PartialEq)]
enum Event {
    /// Nothing but their size.
    Plain(f32),
    /// One element has this value.
    Spoiled(f32),
    /// Every other tensor has none.
    Missing,
    /// No tensor has one.
    Idle,
}

const EVENTS: [Event; 10] = [
    Event::Plain(1e-3),
    Event::Plain(0.1),
    Event::Spoiled(f32::INFINITY),
    Event::Plain(1e-4),
    Event::Missing,
    Event::Spoiled(f32::NAN),
    Event::Idle,
    Event::Plain(1e-2),
    Event::Plain(0.0),
    Event::Plain(1e-2),
];

/// Tensors that are empty, tiny, ragged, longer than a piece, and made of short and of long rows,
/// and one for each of the recipe's globs. Matrices have a multiple of `rows` rows.
pub fn awkward_model(recipe: &Recipe) -> Result<Vec<ParamSpec>> {
    let (config, dtype) = (recipe.config(), recipe.dtype());
    let (names, rows) = config.examples();
    if rows > 1 << 12 {
        bail!(Usage, "a model that all the recipe's blocks divide needs {rows} rows, which is too large to verify");
    }
    let tall = |at_least: usize| at_least.next_multiple_of(rows);
    // The reference takes its time over a product, and so does one through a long side.
    let has_products = has_products(recipe)?;
    let length = if has_products { 150 } else { 17_000 };
    let shapes: [&[usize]; 10] = [
        &[tall(18), 241.min(length / 4)],
        &[],
        &[0],
        &[rows, 0],
        &[3],
        &[70_001],
        &[tall(300.min(length / 2)), 16],
        &[rows, (length / rows) | 1],
        &[tall(6), tall(4), 192.min(length / 12)],
        &[tall(40), 1],
    ];
    let mut specs: Vec<_> =
        shapes.iter().enumerate().map(|(n, shape)| ParamSpec::new(format!("t{n}"), shape, dtype)).collect();
    specs.retain(|spec| !names.contains(&spec.names[0]));
    specs.extend(
        names.iter().zip([0, 7, 8, 6].iter().cycle()).map(|(name, &shape)| ParamSpec::new(name, shapes[shape], dtype)),
    );
    for spec in specs.iter_mut().filter(|spec| spec.shape.len() > 1) {
        config.listed_rows(&spec.names, spec.shape.len()).into_iter().for_each(|rows| spec.shape = vec![rows, 5]);
    }
    // A rule with products may be for matrices only. A reset's globs have no say in that.
    let plain = recipe.with("reset", false)?.for_steps(EVENTS.len() as u64)?;
    let is_refused = |spec: &ParamSpec| {
        let binding = Binding::new(plain.config(), std::slice::from_ref(spec), Some(2));
        binding.is_ok_and(|binding| lower::step(plain.config(), &binding.classes, Fusion::Fused).is_err())
    };
    specs.retain(|spec| !has_products || spec.shape.len() > 1 || !is_refused(spec));
    Ok(specs)
}

fn has_products(recipe: &Recipe) -> Result<bool> {
    let program = lower::step(recipe.config(), &foreseen(recipe.config())?, Fusion::Fused)?;
    Ok(program.multiplies().next().is_some())
}

/// Checks a recipe with its resets brought forward, or, if it has none, both as it is and with some. One with products
/// is also checked without its casts, whose rounding allows only a loose comparison.
pub fn verify(recipe: &Recipe, device: &Device, options: Options) -> Result<Difference> {
    let mut difference = Difference::default();
    let specs = awkward_model(recipe)?;
    let mut changes = vec![("step.max_skips", "100")];
    changes.extend(recipe.config().scaler.as_ref().map(|_| ("scaler.growth_interval", "2")));
    let has_products = has_products(recipe)?;
    if recipe.config().reset.is_none() || has_products {
        run(&recipe.with_all(changes.clone())?, &specs, device, options, ExecutorKind::Reference32, &mut difference)?;
    }
    changes.extend([("reset.every", "3")].into_iter().chain(has_products.then_some(("precision.casts", "false"))));
    run(&recipe.with_all(changes)?, &specs, device, options, ExecutorKind::Reference32, &mut difference)?;
    Ok(difference)
}

/// Takes the steps on one model, and adds what differs from the reference.
pub fn run(
    recipe: &Recipe,
    specs: &[ParamSpec],
    device: &Device,
    options: Options,
    judge: ExecutorKind,
    difference: &mut Difference,
) -> Result<()> {
    let builder = Optimizer::builder(recipe).steps(EVENTS.len() as u64).head_dim(2);
    let mut found = SyntheticModel::new(builder.clone().device(device), options, specs)?;
    let mut expected = SyntheticModel::new(builder, Options { executor: judge, ..Options::default() }, specs)?;
    for n in 0..specs.len() {
        found.set_weights(n, &random(n, found.elements(n), 0.5))?;
    }
    for (step, event) in EVENTS.into_iter().enumerate() {
        expected.follow(&found)?;
        let scale = found.optimizer.stats()?.scale as f32;
        let mut before = Vec::new();
        for (n, spec) in specs.iter().enumerate() {
            // Parameters and gradients are misaligned in turn, and each on its own.
            found.relocate(n, [usize::from((n + step) % 4 == 1), usize::from((n + step) % 5 == 2)])?;
            let size = if let Event::Plain(size) = event { size } else { 1e-2 };
            let limit = if spec.grad == DType::F16 { 6e4 } else { f32::MAX };
            let mut grad = random(1000 * (step + 1) + n, spec.elements(), (size * scale).min(limit));
            if let (Event::Spoiled(value), Some(last)) =
                (event, grad.last_mut().filter(|_| n >= step.min(specs.len() - 1)))
            {
                *last = value;
            }
            let present = event != Event::Idle && !(event == Event::Missing && n % 2 == 0);
            [&mut found, &mut expected]
                .into_iter()
                .try_for_each(|model| model.set_grad(n, present.then_some(&grad)))?;
            let trained = found.optimizer.binding.tensors.iter().any(|tensor| tensor.position == n);
            before.push(if trained { found.masters(n)? } else { vec![] });
        }
        found.step()?;
        expected.step()?;
        let had_failed = difference.failure.is_some();
        difference.add(&found, &expected, &before)?;
        if let Some(failure) = difference.failure.as_mut().filter(|_| !had_failed) {
            *failure = format!("in call {}, {failure}", step + 1);
        }
    }
    Ok(())
}
