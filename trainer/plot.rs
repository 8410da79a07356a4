//! Curves as SVG: one quantity over a run's attempts with skips and resets marked, or one of several runs.
//!
//! The colours suit both a light and a dark page, and the legend in `report.html` repeats them.

use plotters::prelude::*;

use super::metrics::Point;

const CURVES: [RGBColor; 8] = [
    RGBColor(0x25, 0x63, 0xeb),
    RGBColor(0xea, 0x58, 0x0c),
    RGBColor(0x0d, 0x94, 0x88),
    RGBColor(0xc0, 0x26, 0xd3),
    RGBColor(0xca, 0x8a, 0x04),
    RGBColor(0xe1, 0x1d, 0x48),
    RGBColor(0x65, 0xa3, 0x0d),
    RGBColor(0x78, 0x71, 0x6c),
];
const SKIP: RGBColor = RGBColor(0xdc, 0x26, 0x26);
const RESET: RGBColor = RGBColor(0x05, 0x96, 0x69);
const INK: RGBColor = RGBColor(0x80, 0x86, 0x90);

/// Twice the size on the page, because plotters draws on whole pixels.
const SIZE: (u32, u32) = (1040, 520);
/// A long run is thinned to this many columns, which bounds the size of the page.
const COLUMNS: usize = 500;

/// The vertical axis: linear from zero, linear around the values, or of the powers of a base.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    Linear,
    Close,
    Powers(u8),
}

impl Axis {
    /// Linear, unless the values span so much that most would lie flat on the floor.
    pub fn fitting(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) = bounds(values);
        if low > 0.0 && high > 50.0 * low { Self::Powers(10) } else { Self::Linear }
    }

    fn place(self, value: f64) -> f64 {
        match self {
            Self::Linear | Self::Close => value.clamp(-1e300, 1e300),
            Self::Powers(base) => value.log(base.into()),
        }
    }

    /// The range that shows the placed values, and the most labels that it should get.
    fn range(self, low: f64, high: f64) -> (std::ops::Range<f64>, usize) {
        match self {
            Self::Linear if low == 0.0 && high == 0.0 => (0.0..1.0, 7),
            Self::Linear => (low.min(0.0) * 1.05..high.max(0.0) * 1.05, 7),
            Self::Close => {
                let margin = (0.05 * (high - low)).max(0.01 * high.abs().max(1.0));
                (low - margin..high + margin, 7)
            }
            Self::Powers(_) => {
                let (low, high) = ((low - 0.01).floor(), (high + 0.01).ceil());
                (low..high, ((high - low) as usize + 1).min(9))
            }
        }
    }

    fn label(self, place: f64) -> String {
        match self {
            Self::Linear | Self::Close => short(place),
            Self::Powers(10) => short(10f64.powf(place)),
            Self::Powers(base) => format!("{base}^{place:.0}"),
        }
    }
}

/// Draws `values`, which are pairs of an attempt and a number, over the attempts of `run`.
pub fn draw(values: &[(u64, f64)], axis: Axis, run: &[Point]) -> Result<String, String> {
    let last = run.iter().map(|point| point.attempt).max().unwrap_or(0).max(1) as f64;
    let (skips, resets) = (marks(run, last, |point| point.skipped), marks(run, last, |point| point.reset));
    let curve = values.iter().map(|&(attempt, value)| (attempt as f64, value)).collect();
    chart(&[curve], axis, last, &[(resets, RESET, 7), (skips, SKIP, 2)], None)
}

/// Draws a curve for each run, and a horizontal line at `level`.
pub fn draw_runs(curves: &[Vec<(f64, f64)>], level: Option<f64>) -> Result<String, String> {
    let points = || curves.iter().flatten();
    let axis =
        if Axis::fitting(points().map(|point| point.1)) == Axis::Linear { Axis::Close } else { Axis::Powers(10) };
    chart(curves, axis, bounds(points().map(|point| point.0)).1.max(1.0), &[], level)
}

/// The colour of the `n`-th curve, for a legend.
pub fn colour(n: usize) -> String {
    let RGBColor(red, green, blue) = CURVES[n % CURVES.len()];
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// `marks` are vertical lines, with their colour and width.
fn chart(
    curves: &[Vec<(f64, f64)>],
    axis: Axis,
    last: f64,
    marks: &[(Vec<f64>, RGBColor, u32)],
    level: Option<f64>,
) -> Result<String, String> {
    let place = |curve: &Vec<(f64, f64)>| -> Vec<_> {
        curve.iter().map(|&(x, value)| (x, axis.place(value))).filter(|(_, place)| place.is_finite()).collect()
    };
    let curves: Vec<_> = curves.iter().map(place).collect();
    let (low, high) = bounds(curves.iter().flatten().map(|&(_, place)| place));
    let (range, labels) = axis.range(low, high);

    let mut svg = String::new();
    let mut paint = || -> Result<(), DrawingAreaErrorKind<_>> {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(16)
            .margin_right(40)
            .x_label_area_size(44)
            .y_label_area_size(96)
            .build_cartesian_2d(0.0..last, range.clone())?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.25))
            .axis_style(INK)
            .label_style(("sans-serif", 30, &INK))
            .x_labels((last as usize + 1).min(7))
            .x_label_formatter(&|attempt| format!("{attempt:.0}"))
            .y_labels(labels)
            .y_label_formatter(&|&place| axis.label(place))
            .draw()?;

        for (attempts, colour, width) in marks {
            let style = colour.mix(0.55).stroke_width(*width);
            let line = |&x| PathElement::new([(x, range.start), (x, range.end)], style);
            chart.draw_series(attempts.iter().map(line))?;
        }
        let level = level.map(|level| axis.place(level)).filter(|place| range.contains(place));
        chart.draw_series(level.map(|y| PathElement::new([(0.0, y), (last, y)], INK.stroke_width(2))))?;
        for (curve, colour) in curves.iter().zip(CURVES.iter().cycle()) {
            let dots = if curve.len() <= 30 { 5 } else { 0 };
            chart.draw_series(LineSeries::new(thinned(curve), colour.filled().stroke_width(3)).point_size(dots))?;
        }
        area.present()
    };
    paint().map_err(|error| error.to_string())?;
    Ok(svg)
}

/// Three significant digits at most.
fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    if rounded == 0.0 || (0.01..1e5).contains(&rounded.abs()) {
        format!("{}", rounded + 0.0)
    } else {
        format!("{rounded:e}")
    }
}

/// The least and the greatest value; zeros if there are none.
fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.map(|x| (x, x)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default()
}

/// The attempts to mark, one to a column at most.
fn marks(run: &[Point], last: f64, is_marked: fn(&Point) -> bool) -> Vec<f64> {
    let mut attempts: Vec<_> = run.iter().filter(|point| is_marked(point)).map(|point| point.attempt as f64).collect();
    attempts.dedup_by_key(|attempt| (*attempt / last * COLUMNS as f64) as usize);
    attempts
}

/// Keeps each column's lowest and highest point, so that no spike is lost.
fn thinned(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let mut kept = Vec::new();
    for column in points.chunks(points.len().div_ceil(COLUMNS).max(1)) {
        let by_height = |a: &&(f64, f64), b: &&(f64, f64)| a.1.total_cmp(&b.1);
        kept.extend(column.iter().min_by(by_height));
        kept.extend(column.iter().max_by(by_height));
    }
    kept.sort_by(|a: &(f64, f64), b| a.0.total_cmp(&b.0));
    kept.dedup();
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(attempts: u64) -> Vec<Point> {
        let point = |attempt| Point { attempt, skipped: attempt % 3 == 0, ..Point::default() };
        (1..=attempts).map(point).collect()
    }

    #[test]
    fn a_long_run_gives_a_small_plot_that_keeps_its_spike() {
        let height = |attempt| if attempt == 77_777 { 9.0 } else { (attempt % 2) as f64 };
        let values: Vec<_> = (1..=200_000).map(|attempt| (attempt, height(attempt))).collect();
        assert!(draw(&values, Axis::Linear, &run(200_000)).unwrap().len() < 100_000);
        let points: Vec<_> = values.iter().map(|&(attempt, y)| (attempt as f64, y)).collect();
        assert!(thinned(&points).contains(&(77_777.0, 9.0)));
    }

    #[test]
    fn any_numbers_can_be_drawn() {
        let numbers = [0.0, 1.0, -1.0, 5e-324, 1e-300, 1e-17, 1e-15, 1e38, f64::MAX, f64::MIN];
        for (a, b) in numbers.into_iter().flat_map(|a| numbers.map(|b| (a, b))) {
            for len in 0..=2 {
                let values = &[(1, a), (2, b)][..len];
                for axis in
                    [Axis::Linear, Axis::Close, Axis::Powers(2), Axis::fitting(values.iter().map(|value| value.1))]
                {
                    let svg = draw(values, axis, &run(len as u64)).unwrap();
                    assert!(svg.contains("</svg>") && !svg.contains("NaN"), "{values:?}");
                }
            }
        }
    }
}
