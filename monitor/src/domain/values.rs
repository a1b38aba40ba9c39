//! Durations and sizes, as the config file and the flags give them.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use super::allocation::parse_mebibytes;

/// A leap year. humantime reads "1y" as 365.25 days, and "12months" as a little more.
const MAX_DURATION: Duration = Duration::from_hours(24 * 366);

#[derive(Debug, thiserror::Error)]
pub enum InvalidDuration {
    #[error("{0:?} is ambiguous; write \"m\" for minutes")]
    Ambiguous(String),
    #[error("{0:?} is longer than a year")]
    TooLong(String),
    #[error("{0}; write a duration such as \"90s\" or \"5m\"")]
    Malformed(humantime::DurationError),
}

pub fn parse_duration(text: &str) -> Result<Duration, InvalidDuration> {
    // humantime reads "M" as months, where people often mean minutes.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(InvalidDuration::Ambiguous(text.to_owned()));
    }
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(InvalidDuration::TooLong(text.to_owned())),
        Err(error) => Err(InvalidDuration::Malformed(error)),
    }
}

/// A bare number gets the same answer as one in quotes.
fn text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let value = toml::Value::deserialize(input)?;
    Ok(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    parse_duration(&text(input)?).map_err(de::Error::custom)
}

pub fn mebibytes<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    parse_mebibytes(&text(input)?).map_err(de::Error::custom)
}

pub fn interval<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let span = duration(input)?;
    if span < Duration::from_millis(100) {
        return Err(de::Error::custom("this must be at least 100ms"));
    }
    Ok(span)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_is_accepted_however_it_is_written() {
        for text in ["1y", "1year", "12months", "52w", "365d", "366d"] {
            assert!(parse_duration(text).is_ok(), "{text}");
        }
        assert_eq!(
            parse_duration("367d").unwrap_err().to_string(),
            r#""367d" is longer than a year"#
        );
    }
}
