//! Reads durations such as `"24h"` at compile time.

use std::time::Duration;

use humantime::DurationError;

/// The runtime holds its builders to the same limit, which every store can represent.
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

/// The duration in milliseconds, or what is wrong with it.
pub fn millis(text: &str) -> Result<u64, String> {
    // To humantime `M` is a month, but people who write "5M" mostly mean minutes.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("`M` could be minutes or months: write `m` for minutes, or use days".into());
    }
    match humantime::parse_duration(text.trim().to_lowercase().as_str()) {
        Ok(duration) if duration.subsec_nanos() % 1_000_000 != 0 => {
            Err("durations count whole milliseconds: write one such as \"250ms\"".into())
        }
        Ok(duration) if duration <= LONGEST => {
            Ok(duration.as_secs() * 1000 + u64::from(duration.subsec_millis()))
        }
        Ok(_) | Err(DurationError::NumberOverflow) => {
            Err("this duration is too long: write \"3650d\" at most".into())
        }
        Err(_) => Err(format!(
            "{text:?} is not a duration: write a number and a unit, such as \"500ms\", \"30s\", \
             \"5m\", \"24h\" or \"7d\""
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::millis;

    #[test]
    fn spelling_does_not_change_a_duration() {
        for text in ["90m", "1h30m", "1h 30m", " 90 min ", "1H 30Min", "1.5h", "5400000ms"] {
            assert_eq!(millis(text), Ok(5_400_000), "{text}");
        }
    }
}
