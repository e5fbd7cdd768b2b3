//! The README's chart: a panel of bars for each headline row, under a line for its ceiling.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

const PANELS: [&str; 4] = ["load", "stream", "fetch", "staged"];
const WIDTH: u32 = 820;
const MARGIN: u32 = 24;
/// Where bars begin, and the length of each panel's longest.
const BAR_START: u32 = 250;
const BAR_LENGTH: f64 = 480.0;
const PITCH: u32 = 22;

/// The chart has a background of its own, so it stays readable where a page's theme is not the
/// system's.
const STYLE: &str = "\
text{font:13px system-ui,'Segoe UI',Helvetica,Arial,sans-serif;fill:#1f2328}
.title{font-size:17px}.title,.heading,text.hostpin{font-weight:600}.heading{font-size:14px}
.note{font-size:12px;fill:#59636e}.card{fill:#fff;stroke:#d1d9e0}
rect.hostpin{fill:#0969da}rect.baseline{fill:#afb8c1}line{stroke:#59636e;stroke-dasharray:4 3}
@media(prefers-color-scheme:dark){
text{fill:#f0f6fc}.note{fill:#9198a1}.card{fill:#0d1117;stroke:#3d444d}
rect.hostpin{fill:#4493f8}rect.baseline{fill:#59636e}line{stroke:#9198a1}}";

/// The output of `hostpin bench --json`, or of the PyTorch script.
#[derive(Deserialize)]
pub struct Run {
    device: Device,
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Device {
    name: String,
}

#[derive(Deserialize)]
struct Row {
    name: String,
    /// Only hostpin's rows have one.
    title: Option<String>,
    series: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    name: String,
    role: String,
    median: f64,
}

pub fn draw(runs: &[Run]) -> Result<String> {
    let device = &runs.first().context("there are no results")?.device.name;
    if let Some(other) = runs.iter().map(|run| &run.device.name).find(|name| *name != device) {
        bail!("the results are of two devices, {device} and {other}");
    }
    let (mut panels, top) = (String::new(), 56);
    let mut y = top;
    for name in PANELS {
        let rows = || runs.iter().flat_map(|run| &run.rows).filter(|row| row.name == name);
        if let Some(title) = rows().find_map(|row| row.title.as_deref()) {
            y = panel(&mut panels, y, title, rows().flat_map(|row| &row.series).collect())?;
        }
    }
    ensure!(y > top, "the results have none of hostpin's rows {}", PANELS.join(", "));
    let (height, title) = (y + MARGIN, format!("hostpin on {}", escape(device)));
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img">
<title>{title}</title>
<style>{STYLE}</style>
<rect class="card" x=".5" y=".5" width="{}" height="{}" rx="8"/>
<text class="title" x="{MARGIN}" y="34">{title}</text>
<text class="note" x="{MARGIN}" y="53">Medians of one run, in GB/s. Longer is faster.</text>
{panels}</svg>
"#,
        WIDTH - 1,
        height - 1,
    ))
}

/// Draws from `y` down, and returns where the panel ends.
fn panel(svg: &mut String, mut y: u32, title: &str, mut series: Vec<&Series>) -> Result<u32> {
    // A setting of hostpin's own is no rival.
    series.retain(|it| it.role != "baseline" || !it.name.starts_with("hostpin"));
    series.sort_by(|a, b| b.median.total_cmp(&a.median));
    let scale = BAR_LENGTH / series.first().context("a row has no series")?.median;
    let end = |series: &Series| f64::from(BAR_START) + series.median * scale;
    let (ceilings, bars): (Vec<_>, Vec<_>) =
        series.into_iter().partition(|it| it.role == "ceiling");

    y += 34;
    let mut letters = title.chars();
    let title: String =
        letters.next().map(|it| it.to_ascii_uppercase()).into_iter().chain(letters).collect();
    writeln!(svg, r#"<text class="heading" x="{MARGIN}" y="{y}">{}</text>"#, escape(&title))?;
    y += 10;
    if let Some(ceiling) = ceilings.first() {
        let (x, bottom) = (end(ceiling), y + PITCH * bars.len() as u32 - 2);
        let (above, name, median) = (y - 10, escape(&ceiling.name), ceiling.median);
        writeln!(svg, r#"<line x1="{x:.1}" x2="{x:.1}" y1="{}" y2="{bottom}"/>"#, y - 6)?;
        let label = format!("ceiling {median:.1}: {name}");
        let right = WIDTH - MARGIN;
        writeln!(
            svg,
            r#"<text class="note" x="{right}" y="{above}" text-anchor="end">{label}</text>"#
        )?;
    }
    for bar in bars {
        let class = if bar.role == "hostpin" { "hostpin" } else { "baseline" };
        let (name, median, length) = (escape(&bar.name), bar.median, bar.median * scale);
        let (left, right, text_y) = (BAR_START - 10, WIDTH - MARGIN, y + 13);
        let label = format!(r#"<text class="{class}" y="{text_y}" text-anchor="end""#);
        writeln!(svg, r#"{label} x="{left}">{name}</text>{label} x="{right}">{median:.1}</text>"#)?;
        let size = format!(r#"width="{length:.1}" height="16" rx="2""#);
        writeln!(svg, r#"<rect class="{class}" x="{BAR_START}" y="{y}" {size}/>"#)?;
        y += PITCH;
    }
    Ok(y - 6)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn run(device: &str, row: Value) -> Run {
        serde_json::from_value(json!({"device": {"name": device}, "rows": [row]})).unwrap()
    }

    #[test]
    fn a_peer_joins_hostpins_panel_on_the_ceilings_scale_and_only_from_the_same_device() {
        let ours = json!({"name": "load", "title": "load", "series": [
            {"name": "hostpin", "role": "hostpin", "median": 15.0},
            {"name": "reads", "role": "ceiling", "median": 20.0},
        ]});
        let peer = json!({"name": "load", "series": [
            {"name": "a <peer>", "role": "baseline", "median": 5.0},
        ]});
        let svg = draw(&[run("A&B", ours.clone()), run("A&B", peer.clone())]).unwrap();
        for piece in ["A&amp;B", "a &lt;peer&gt;", r#"width="360.0""#, r#"width="120.0""#] {
            assert!(svg.contains(piece), "{piece} is not in {svg}");
        }
        assert!(draw(&[run("A", peer.clone())]).is_err());
        assert!(draw(&[run("A", ours), run("B", peer)]).is_err());
    }
}
