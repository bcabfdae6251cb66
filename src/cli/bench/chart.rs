//! Line charts as SVG.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (560, 300);
const FONT: (&str, u32) = ("sans-serif", 15);
const GRID: RGBColor = RGBColor(225, 228, 232);
/// Okabe and Ito's palette, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
/// Keeps the axes finite, whatever a saved run says.
const VALUE_MIN: f64 = 1e-3;
const VALUE_MAX: f64 = 1e12;
/// Up to this many points, each gets a dot.
const DOTS_MAX: usize = 30;

pub fn css_colour(run: usize) -> String {
    let RGBColor(red, green, blue) = COLOURS[run % COLOURS.len()];
    format!("#{red:02x}{green:02x}{blue:02x}")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    Logarithmic,
    /// Values are the number of nines: 2 is the 99th percentile.
    Nines,
}

impl Scale {
    fn position(self, value: f64) -> f64 {
        match self {
            Self::Logarithmic => value.clamp(VALUE_MIN, VALUE_MAX).log10(),
            _ => value.clamp(0.0, VALUE_MAX),
        }
    }

    /// The ends of an axis that holds `positions`, and how many labels it may have.
    fn axis(self, positions: impl Iterator<Item = f64> + Clone) -> (std::ops::Range<f64>, usize) {
        let high = positions.clone().reduce(f64::max).unwrap_or(1.0);
        let low = match self {
            Self::Linear => return (0.0..(high * 1.05).max(VALUE_MIN), 8),
            Self::Logarithmic => positions.fold(high, f64::min).floor(),
            Self::Nines => 0.0,
        };
        let high = high.ceil().max(low + 1.0);
        (low..high, (high - low) as usize + 1)
    }

    fn label(self, position: f64) -> String {
        match self {
            Self::Linear => short(position),
            // Only whole powers of ten are round numbers.
            _ if (position - position.round()).abs() > 1e-6 => String::new(),
            Self::Logarithmic => short(10f64.powf(position)),
            Self::Nines => {
                let decimals = (position.round() as usize).saturating_sub(2);
                format!("{:.decimals$}%", 100.0 - 100.0 / 10f64.powf(position))
            }
        }
    }
}

fn short(value: f64) -> String {
    let (scaled, unit) = match value {
        999_999.5.. => (value / 1e6, "M"),
        999.5.. => (value / 1e3, "k"),
        _ => (value, ""),
    };
    let digits = format!("{scaled:.4}");
    format!("{}{unit}", digits.trim_end_matches('0').trim_end_matches('.'))
}

pub struct Line {
    pub run: usize,
    pub points: Vec<(f64, f64)>,
}

pub struct Chart {
    pub x: (&'static str, Scale),
    pub y: (&'static str, Scale),
    pub lines: Vec<Line>,
    /// Drawn as a level line.
    pub bound: Option<f64>,
}

impl Chart {
    /// It holds numbers and our own titles only, never a user's text.
    pub fn svg(&self) -> Result<String> {
        let ((x_title, x_scale), (y_title, y_scale)) = (self.x, self.y);
        let place = |&(x, y): &(f64, f64)| (x_scale.position(x), y_scale.position(y));
        let all = self.lines.iter().flat_map(|line| line.points.iter().map(place));
        let bound = self.bound.map(|bound| y_scale.position(bound));
        let (xs, x_labels) = x_scale.axis(all.clone().map(|(x, _)| x));
        let (ys, y_labels) = y_scale.axis(all.map(|(_, y)| y).chain(bound));

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .margin_right(32)
                .x_label_area_size(42)
                .y_label_area_size(62)
                .build_cartesian_2d(xs.clone(), ys)?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(GRID)
                .label_style(FONT)
                .x_desc(x_title)
                .y_desc(y_title)
                .x_labels(x_labels)
                .y_labels(y_labels)
                .x_label_formatter(&|&position| x_scale.label(position))
                .y_label_formatter(&|&position| y_scale.label(position))
                .draw()?;
            if let Some(y) = bound {
                let ends = [(xs.start, y), (xs.end, y)];
                chart.draw_series(DashedLineSeries::new(ends, 6, 4, BLACK.into()))?;
            }
            for Line { run, points } in &self.lines {
                let style = COLOURS[run % COLOURS.len()].filled().stroke_width(2);
                let dot = if points.len() <= DOTS_MAX { 2 } else { 0 };
                let line = LineSeries::new(points.iter().map(place), style).point_size(dot);
                chart.draw_series(line)?;
            }
            area.present()?;
        }
        Ok(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_are_labelled_in_round_numbers() {
        let labels = |scale: Scale, positions: [f64; 4]| positions.map(|at| scale.label(at));
        assert_eq!(labels(Scale::Linear, [0.0, 2.5, 1500.0, 2e6]), ["0", "2.5", "1.5k", "2M"]);
        assert_eq!(labels(Scale::Logarithmic, [-2.0, 0.5, 2.0, 3.0]), ["0.01", "", "100", "1k"]);
        assert_eq!(labels(Scale::Nines, [0.0, 1.0, 2.0, 4.0]), ["0%", "90%", "99%", "99.99%"]);
    }

    #[test]
    fn absurd_figures_still_make_a_chart() {
        for points in [vec![], vec![(0.0, 0.0)], vec![(-1.0, f64::MAX), (f64::MAX, -1.0)]] {
            for scale in [Scale::Linear, Scale::Logarithmic] {
                let lines = vec![Line { run: 7, points: points.clone() }];
                let chart = Chart { x: ("x", scale), y: ("y", scale), lines, bound: Some(0.0) };
                let svg = chart.svg().unwrap();
                assert!(svg.starts_with("<svg") && !svg.contains("NaN"), "{svg}");
            }
        }
    }
}
