//! Whether a value that ArcadeDB returns is the one that was sent. It writes some in another way.

use crate::mirror::model::{Form, Property, Scalar};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// Both are JSON.
pub fn are_equal(property: &Property, sent: &[u8], found: &str) -> bool {
    if sent == found.as_bytes() && property.data_type() != "DECIMAL" {
        return true;
    }
    let Ok(sent) = serde_json::from_slice::<Value>(sent) else { return false };
    if property.data_type() == "DECIMAL" {
        // Not through `Value`, which would round it.
        return sent.as_str().map_or(found == "null", |digits| decimal(digits) == decimal(found));
    }
    let scalar = if property.form == Form::Vector { Scalar::Float4 } else { property.scalar };
    let is_native = matches!(property.form, Form::Native | Form::List | Form::Vector);
    serde_json::from_str(found)
        .is_ok_and(|found| sent == found || is_native && are_alike(scalar, &sent, &found))
}

/// The same for any two JSON values of a key that [`are_equal`], to look them up by.
pub fn outline(property: &Property, json: &[u8]) -> String {
    let text = String::from_utf8_lossy(json);
    let value = || serde_json::from_slice::<Value>(json).unwrap_or_default();
    match property.data_type() {
        "DECIMAL" => decimal(text.trim_matches('"')).unwrap_or_default().1,
        "DATETIME_MICROS" => text.chars().filter(|c| ('1'..='9').contains(c)).collect(),
        "DOUBLE" => format!("{:?}", float(&value())),
        "FLOAT" => format!("{:?}", narrow_float(&value())),
        _ => value().to_string(),
    }
}

fn are_alike(scalar: Scalar, sent: &Value, found: &Value) -> bool {
    match (scalar, sent, found) {
        (_, Value::Array(sent), Value::Array(found)) => {
            sent.len() == found.len()
                && sent.iter().zip(found).all(|(a, b)| a == b || are_alike(scalar, a, b))
        }
        (Scalar::Float8, ..) => {
            float(sent).is_some() && float(sent).map(f64::to_bits) == float(found).map(f64::to_bits)
        }
        (Scalar::Float4, ..) => {
            let bits = |value| narrow_float(value).map(f32::to_bits);
            bits(sent).is_some() && bits(sent) == bits(found)
        }
        // It leaves out seconds and digits that are zero.
        (Scalar::Timestamp, Value::String(sent), Value::String(found)) => sent
            .strip_prefix(&found.replace(' ', "T"))
            .is_some_and(|rest| rest.bytes().all(|c| b":.0".contains(&c))),
        (Scalar::Bytea, Value::Object(_), Value::Array(signed)) => {
            let bytes: Option<Vec<u8>> =
                signed.iter().map(|byte| Some(byte.as_i64()? as u8)).collect();
            bytes.is_some_and(|bytes| sent["$bytes"] == BASE64_STANDARD.encode(bytes))
        }
        _ => false,
    }
}

fn float(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some("PosInfinity") => Some(f64::INFINITY),
        Some("NegInfinity") => Some(f64::NEG_INFINITY),
        Some(text) => text.parse().ok(),
        None => value.as_f64(),
    }
}

/// By its digits: narrowing a double that was read from them could round twice.
fn narrow_float(value: &Value) -> Option<f32> {
    float(value)?.to_string().parse().ok()
}

/// The sign, the significant digits, and the power of ten of the last of them.
fn decimal(text: &str) -> Option<(bool, String, i64)> {
    let (mantissa, exponent) = text.split_once(['E', 'e']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa
        .trim_start_matches('-')
        .split_once('.')
        .unwrap_or((mantissa.trim_start_matches('-'), ""));
    let digits = format!("{whole}{fraction}");
    let significant = digits.trim_end_matches('0');
    let power = exponent.parse::<i64>().ok()? - fraction.len() as i64
        + (digits.len() - significant.len()) as i64;
    let significant = significant.trim_start_matches('0').to_owned();
    Some(if significant.is_empty() {
        Default::default()
    } else {
        (text.starts_with('-'), significant, power)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn float_keys_share_an_outline_only_if_they_are_equal() {
        for (scalar, sent, found, next) in [
            (Scalar::Float4, "0.10000000149011612", "0.1", "0.10000001"),
            (Scalar::Float8, "1e22", "1.0E22", "1.0000000000000002E22"),
            (Scalar::Float8, "\"-0\"", "-0.0", "4.9E-324"),
        ] {
            let key =
                Property { name: "id".into(), column: 0, sql_type: 0, scalar, form: Form::Native };
            let [sent, found, next] =
                [sent, found, next].map(|json| outline(&key, json.as_bytes()));
            assert_eq!(sent, found);
            assert_ne!(sent, next);
        }
    }

    #[test]
    fn decimals_are_equal_by_value_and_to_the_last_digit() {
        for (sent, found) in [
            ("0.00000000000000000001", "1E-20"),
            ("1500", "1.5E+3"),
            ("-1.50", "-1.5"),
            ("0.00", "0"),
        ] {
            assert_eq!(decimal(sent), decimal(found));
        }
        for (sent, found) in
            [("9007199254740993", "9007199254740992"), ("1", "-1"), ("10", "1"), ("1", "\"1\"")]
        {
            assert_ne!(decimal(sent), decimal(found));
        }
    }
}
