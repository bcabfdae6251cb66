//! Line charts as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

const SIZE: (u32, u32) = (560, 300);
const FONT: (&str, u32) = ("sans-serif", 17);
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
const MARKS_MAX: usize = 8;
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

    /// An axis that holds `positions`, marked at round numbers.
    fn axis(self, positions: impl Iterator<Item = f64> + Clone) -> Axis {
        let high = positions.clone().fold(self.position(0.0), f64::max);
        let low = positions.fold(high, f64::min);
        let marks: Vec<f64> = match self {
            Self::Linear => RangedCoordf64::from(0.0..high.max(VALUE_MIN)).key_points(MARKS_MAX),
            Self::Nines => (0..=high as u32).map(f64::from).collect(),
            Self::Logarithmic => {
                let within: &[f64] = if high - low < 2.5 { &[1.0, 2.0, 5.0] } else { &[1.0] };
                let decades = (low.floor() as i32..=high.ceil() as i32 + 1).map(f64::from);
                let all: Vec<_> =
                    decades.flat_map(|at| within.iter().map(move |x| at + x.log10())).collect();
                let first = all.partition_point(|&mark| mark <= low) - 1;
                all[first..=all.partition_point(|&mark| mark <= high)].to_vec()
            }
        };
        let end = marks.iter().copied().fold(high.max(marks[0] + VALUE_MIN), f64::max);
        Axis { range: marks[0]..end, marks }
    }

    fn label(self, position: f64) -> String {
        match self {
            Self::Linear => short(position),
            Self::Logarithmic => short(10f64.powf(position)),
            Self::Nines => {
                let decimals = (position as usize).saturating_sub(2);
                format!("{:.decimals$}%", 100.0 - 100.0 / 10f64.powf(position))
            }
        }
    }
}

struct Axis {
    range: Range<f64>,
    marks: Vec<f64>,
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        RangedCoordf64::from(self.range()).map(value, limit)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.marks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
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
    /// The chart as SVG. It is safe to embed, since it holds only numbers and our own titles.
    pub fn svg(&self) -> Result<String> {
        let ((x_title, x_scale), (y_title, y_scale)) = (self.x, self.y);
        let place = |&(x, y): &(f64, f64)| (x_scale.position(x), y_scale.position(y));
        let all = self.lines.iter().flat_map(|line| line.points.iter().map(place));
        let bound = self.bound.map(|bound| y_scale.position(bound));
        let xs = x_scale.axis(all.clone().map(|(x, _)| x));
        let ys = y_scale.axis(all.map(|(_, y)| y).chain(bound));
        let width = xs.range();

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .margin_right(32)
                .x_label_area_size(42)
                .y_label_area_size(62)
                .build_cartesian_2d(xs, ys)?;
            chart
                .configure_mesh()
                .bold_line_style(GRID)
                .label_style(FONT)
                .x_desc(x_title)
                .y_desc(y_title)
                .x_label_formatter(&|&position| x_scale.label(position))
                .y_label_formatter(&|&position| y_scale.label(position))
                .draw()?;
            if let Some(y) = bound {
                let ends = [(width.start, y), (width.end, y)];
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
        let labels = |scale: Scale, values: [f64; 2]| {
            let axis = scale.axis(values.into_iter().map(|value| scale.position(value)));
            axis.marks.iter().map(|&mark| scale.label(mark)).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(labels(Scale::Linear, [900.0, 2100.0]), "0 500 1k 1.5k 2k");
        assert_eq!(labels(Scale::Logarithmic, [0.3, 12.0]), "0.2 0.5 1 2 5 10 20");
        assert_eq!(labels(Scale::Logarithmic, [300.0, 2e6]), "100 1k 10k 100k 1M 10M");
        assert_eq!(labels(Scale::Nines, [0.0, 4.2]), "0% 90% 99% 99.9% 99.99%");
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
