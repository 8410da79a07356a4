//! `report.html`: one page about a run, with no scripts and nothing to fetch.

use minijinja::{Environment, UndefinedBehavior, context};

use super::Summary;
use super::metrics::Point;
use super::plot::{self, Axis};
use crate::{Error, ErrorKind, Recipe, Result};

/// The page. The template escapes every value but the plots, which hold none of the user's text.
pub fn render(summary: &Summary, recipe: &Recipe, points: &[Point]) -> Result<String> {
    let unit = summary.setup.unit();
    let plots = plots(points, unit).map_err(cannot)?;
    let loss = |loss: Option<f64>| loss.map_or("n/a".into(), |loss| format!("{loss:.3}"));
    let setup = &summary.setup;
    let values = context! {
        name => setup.recipe.as_str(),
        device => setup.device.as_str(),
        model => setup.describe_model(),
        data => setup.data.as_deref(),
        data_bytes => grouped(setup.data_bytes as u64),
        tokens_per_step => grouped(setup.tokens_per_step as u64),
        unit => unit,
        seed => setup.seed,
        steps => grouped(setup.steps),
        step => grouped(summary.step),
        attempts => grouped(summary.attempts),
        skips => grouped(summary.skipped_total),
        resets => grouped(summary.resets as u64),
        finished => summary.finished,
        failure => summary.failure.as_ref().map(Error::to_string),
        first_loss => loss(summary.first_loss),
        final_loss => loss(summary.final_loss),
        validation_loss => loss(summary.validation_loss),
        scale => summary.scale.to_string(),
        sample => summary.sample.as_str(),
        recipe => recipe.config().to_toml(),
        plots => plots,
    };
    page(include_str!("report.html"), values)
}

/// Fills a template, which extends `page.html`.
pub fn page(template: &str, values: minijinja::Value) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    // The names' ending is what turns HTML escaping on.
    environment
        .add_template("page.html", include_str!("page.html"))
        .and_then(|()| environment.render_named_str("content.html", template, values))
        .map_err(|error| cannot(error.to_string()))
}

pub fn cannot(why: String) -> Error {
    Error::new(ErrorKind::Io, format!("cannot make the page: {why}"))
}

fn plots(points: &[Point], unit: &str) -> std::result::Result<Vec<minijinja::Value>, String> {
    let series = |value: fn(&Point) -> Option<f64>| -> Vec<(u64, f64)> {
        points.iter().filter_map(|point| Some((point.attempt, value(point)?))).collect()
    };
    let loss = series(|point| point.loss);
    let scale = series(|point| point.scale);
    let norm = series(|point| point.grad_norm);
    // A skipped attempt uses no learning rate.
    let lr = series(|point| point.lr.filter(|_| !point.skipped));
    let fitting = |values: &[(u64, f64)]| Axis::fitting(values.iter().map(|value| value.1));
    let loss_note = format!("nats per {unit}, on the training batch");
    [
        ("Loss", loss_note.as_str(), fitting(&loss), loss),
        ("Loss scale", "after each attempt", Axis::Powers(2), scale),
        ("Gradient norm", "unscaled, before clipping", fitting(&norm), norm),
        ("Learning rate", "of the first trained parameter", Axis::Linear, lr),
    ]
    .into_iter()
    .map(|(title, note, axis, values)| {
        let svg = minijinja::Value::from_safe_string(plot::draw(&values, axis, points)?);
        Ok(context! { title, note, svg, logarithmic => axis != Axis::Linear })
    })
    .collect()
}

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
