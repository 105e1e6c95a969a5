//! Draws the plots. There is no background, and the colours are mid-tones that can be read on
//! light and dark pages; dashes tell the lines apart without colour.

use std::fmt::{Error, Write};

const INK: &str = "#7d8590";
const LINES: [(&str, &str); 5] =
    [("#2f81f7", "none"), ("#d9730d", "9 4"), ("#2da44e", "2 4"), ("#b062d6", "10 4 2 4"), ("#e5484d", "5 5")];
const LEFT: f64 = 70.0;
const RIGHT: f64 = 560.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = 320.0;

/// Both loads are multiples of the database's capacity.
pub struct Point<'a> {
    pub contender: &'a str,
    pub offered: f64,
    pub served: f64,
}

pub fn overload(points: &[Point]) -> Result<String, Error> {
    let widest = points.iter().map(|point| point.offered).fold(1.0, f64::max).ceil();
    let quarters = (points.iter().map(|point| point.served).fold(1.0, f64::max) * 4.0).ceil();
    let x = |offered: f64| (LEFT + offered / widest * (RIGHT - LEFT)).round();
    let y = |served: f64| (BOTTOM - served * 4.0 / quarters * (BOTTOM - TOP)).round();

    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 380" font-family="sans-serif" font-size="14" fill="{INK}">
<title>Goodput against offered load</title>
<text x="315" y="368" text-anchor="middle">Offered load, as a multiple of capacity</text>
<text transform="translate(16 170) rotate(-90)" text-anchor="middle">Goodput, as a share of capacity</text>
"#
    );
    for quarter in 0..=quarters as u32 {
        let (y, percent) = (y(f64::from(quarter) / 4.0), quarter * 25);
        writeln!(svg, r#"<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" stroke-opacity="0.35"/>"#)?;
        writeln!(svg, r#"<text x="{LEFT}" y="{y}" dx="-8" dy="5" text-anchor="end">{percent}%</text>"#)?;
    }
    for times in 0..=widest as u32 {
        writeln!(svg, r#"<text x="{}" y="{BOTTOM}" dy="22" text-anchor="middle">{times}×</text>"#, x(times.into()))?;
    }

    let mut names: Vec<&str> = Vec::new();
    for point in points {
        if !names.contains(&point.contender) {
            names.push(point.contender);
        }
    }
    for (row, name) in names.into_iter().enumerate() {
        let (colour, dashes) = LINES[row % LINES.len()];
        let stroke = format!(r#"fill="none" stroke="{colour}" stroke-width="2.5" stroke-dasharray="{dashes}""#);
        let mut own: Vec<&Point> = points.iter().filter(|point| point.contender == name).collect();
        own.sort_by(|a, b| a.offered.total_cmp(&b.offered));
        let mut line = String::new();
        for (x, y) in own.iter().map(|point| (x(point.offered), y(point.served))) {
            write!(line, "{x},{y} ")?;
            writeln!(svg, r#"<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>"#)?;
        }
        let (y, label) = (TOP + 10.0 + 24.0 * row as f64, name.replace('&', "&amp;").replace('<', "&lt;"));
        writeln!(svg, r#"<polyline points="{}" {stroke}/>"#, line.trim_end())?;
        writeln!(svg, r#"<path d="M{RIGHT} {y}m20 0h34" {stroke}/>"#)?;
        writeln!(svg, r#"<text x="{RIGHT}" y="{y}" dx="62" dy="5">{label}</text>"#)?;
    }
    Ok(svg + "</svg>\n")
}

/// A panel for each named series of rates, `step` seconds apart, all to one scale.
pub fn expiry(series: &[(&str, Vec<f64>)], step: f64) -> Result<String, Error> {
    const PANEL: f64 = 70.0;
    let highest = series.iter().flat_map(|(_, rates)| rates).copied().fold(1.0, f64::max).ceil();
    let steps = series.iter().map(|(_, rates)| rates.len()).max().unwrap_or(1) as f64;
    let x = |at: f64| (LEFT + at / steps * (RIGHT - LEFT)).round();
    let bottom = TOP + PANEL * series.len() as f64;
    let (height, middle, caption) = (bottom + 60.0, bottom / 2.0, bottom + 48.0);

    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 {height}" font-family="sans-serif" font-size="14" fill="{INK}">
<title>Database load through a synchronised expiry</title>
<text x="315" y="{caption}" text-anchor="middle">Seconds since every key was filled</text>
<text transform="translate(16 {middle}) rotate(-90)" text-anchor="middle">Statements a second</text>
"#
    );
    for second in 0..=(steps * step) as u32 {
        let x = x(f64::from(second) / step);
        writeln!(svg, r#"<text x="{x}" y="{bottom}" dy="22" text-anchor="middle">{second}</text>"#)?;
    }
    for (row, (name, rates)) in (1..).zip(series) {
        let (base, colour) = (TOP + PANEL * f64::from(row), LINES[0].0);
        let y = |rate: f64| (base - rate / highest * (PANEL - 18.0)).round();
        let outline: String =
            (1..).zip(rates).map(|(at, rate)| format!("V{}H{}", y(*rate), x(f64::from(at)))).collect();
        writeln!(svg, r#"<path d="M{LEFT} {base}{outline}V{base}Z" fill="{colour}"/>"#)?;
        for rate in [0.0, highest] {
            let y = y(rate);
            writeln!(svg, r#"<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" stroke-opacity="0.35"/>"#)?;
            writeln!(svg, r#"<text x="{LEFT}" y="{y}" dx="-8" dy="4" font-size="11" text-anchor="end">{rate}</text>"#)?;
        }
        writeln!(svg, r#"<text x="{RIGHT}" y="{base}" dx="16" dy="-20">{name}</text>"#)?;
    }
    Ok(svg + "</svg>\n")
}
