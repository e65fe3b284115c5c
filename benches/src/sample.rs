use std::fmt;

/// One figure from each round. It prints as the median and the range, or with `#` as the median.
pub struct Sample(Vec<f64>);

impl FromIterator<f64> for Sample {
    fn from_iter<I: IntoIterator<Item = f64>>(figures: I) -> Self {
        let mut figures = Vec::from_iter(figures);
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, places) = (&self.0, f.precision().unwrap_or(2));
        let median = f64::midpoint(all[(all.len() - 1) / 2], all[all.len() / 2]);
        write!(f, "{median:.places$}")?;
        if !f.alternate() {
            write!(f, " ({:.places$}–{:.places$})", all[0], all[all.len() - 1])?;
        }
        Ok(())
    }
}

/// Starts a Markdown table.
pub fn heading(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
