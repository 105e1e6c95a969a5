//! Durations as people write them, in hints and in settings.

use std::time::Duration;

const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
/// humantime panics on some sums near its own limit, which take more digits than this to write.
const MAX_DIGITS: usize = 16;

/// Such as `250ms` or `1h 30min`, up to ten years.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let is_short = text.bytes().filter(u8::is_ascii_digit).count() <= MAX_DIGITS;
    is_short.then(|| humantime::parse_duration(text).ok())?.filter(|&duration| duration <= TEN_YEARS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_past_any_use_is_refused() {
        assert_eq!(parse_duration("1h 30min"), Some(Duration::from_secs(5400)));
        for text in ["18446744073709551615s1000000000ns", "11y", "1"] {
            assert_eq!(parse_duration(text), None);
        }
    }
}
