//! Splits the text into tokens.

use std::fmt;

use einfuse_core::Scalar;

use crate::diagnostic::{Result, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'s> {
    Name(&'s str),
    Number(Scalar),
    /// Punctuation or an operator, in its ASCII spelling.
    Sign(&'static str),
    /// The end of a line outside any brackets.
    Newline,
    End,
}

/// Longer signs come before their prefixes.
const SIGNS: [&str; 20] = [
    "**", "//", "<=", ">=", "==", "!=", "+", "-", "*", "/", "%", "<", ">", "=", ",", ":", "(", ")", "[", "]",
];

const ALIASES: [(char, Token); 11] = [
    ('·', Token::Sign("*")),
    ('⋅', Token::Sign("*")),
    ('×', Token::Sign("*")),
    ('−', Token::Sign("-")),
    ('^', Token::Sign("**")),
    ('≤', Token::Sign("<=")),
    ('≥', Token::Sign(">=")),
    ('≠', Token::Sign("!=")),
    ('Σ', Token::Name("sum")),
    ('∑', Token::Name("sum")),
    ('∞', Token::Name("inf")),
];

const OPERATOR_WORDS: [&str; 3] = ["and", "or", "not"];

/// The tokens, of which the last two are `Newline` and `End`.
pub fn tokens(text: &str) -> Result<Vec<(Token<'_>, Span)>> {
    let (mut tokens, mut brackets, mut start) = (Vec::new(), Brackets::default(), 0);
    while let Some(first) = text[start..].chars().next() {
        let rest = &text[start..];
        let (token, length) = match first {
            '#' => (None, rest.find('\n').unwrap_or(rest.len())),
            '\n' if brackets.0.is_empty() => (Some(Token::Newline), 1),
            _ if first.is_whitespace() || matches!(first, '\u{200B}' | '\u{FEFF}') => {
                (None, first.len_utf8())
            }
            _ => token(rest, first, start).map(|(token, length)| (Some(token), length))?,
        };
        if let Some(token) = token {
            let span = Span { start, end: if token == Token::Newline { start } else { start + length } };
            brackets.follow(token, span)?;
            tokens.push((token, span));
        }
        start += length;
    }
    if let Some(&(closer, span)) = brackets.0.last() {
        return Err(span.error("this bracket is never closed").help(format!("add a `{closer}`")));
    }
    let end = text.trim_end().len();
    tokens.extend([Token::Newline, Token::End].map(|token| (token, Span { start: end, end })));
    Ok(tokens)
}

/// The token that starts `rest`, and its length.
fn token(rest: &str, first: char, start: usize) -> Result<(Token<'_>, usize)> {
    let span = |length: usize| Span { start, end: start + length };
    if let Some(&(_, token)) = ALIASES.iter().find(|alias| alias.0 == first) {
        return Ok((token, first.len_utf8()));
    }
    if let Some(sign) = SIGNS.into_iter().find(|sign| rest.starts_with(sign)) {
        return Ok((Token::Sign(sign), sign.len()));
    }
    if first.is_alphabetic() || first == '_' {
        let name = &rest[..rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len())];
        let operator = OPERATOR_WORDS.into_iter().find(|&word| word == name);
        return Ok((operator.map_or(Token::Name(name), Token::Sign), name.len()));
    }
    if rest.strip_prefix('.').unwrap_or(rest).starts_with(|c: char| c.is_ascii_digit()) {
        let digits = &rest[..number_length(rest.as_bytes())];
        let number = if digits.contains(['.', 'e', 'E']) {
            digits.parse().ok().filter(|number: &f64| number.is_finite()).map(Scalar::Float)
        } else {
            digits.parse().ok().map(Scalar::Int)
        };
        let number = number.ok_or_else(|| span(digits.len()).error("this number is too large"))?;
        return Ok((Token::Number(number), digits.len()));
    }
    // UTF-16 with no byte order mark reads as UTF-8 with a zero beside each letter.
    if matches!(first, char::REPLACEMENT_CHARACTER | '\0') {
        return Err(span(first.len_utf8()).error("these bytes are not text").help("save the file as UTF-8"));
    }
    let error = span(first.len_utf8()).error(format!("unexpected character {first:?}"));
    Err(match first {
        '&' | '|' | '!' | '~' => error.help("write `and`, `or` and `not`"),
        ';' => error.help("write one statement a line, with no semicolon"),
        '@' => error.help("write a matrix product as `sum(k) A[i, k] * B[k, j]`"),
        '?' => error.help("write `where(condition, a, b)`"),
        '–' | '—' => error.help("write a minus sign as `-`"),
        _ => error,
    })
}

fn number_length(text: &[u8]) -> usize {
    let after_digits =
        |from: usize| from + text[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let whole = after_digits(0);
    let mantissa = if text.get(whole) == Some(&b'.') { after_digits(whole + 1) } else { whole };
    match text[mantissa..] {
        [b'e' | b'E', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => {
            after_digits(mantissa + 2)
        }
        _ => mantissa,
    }
}

/// For each open bracket, the sign that will close it.
#[derive(Default)]
struct Brackets(Vec<(&'static str, Span)>);

impl Brackets {
    fn follow(&mut self, token: Token, span: Span) -> Result<()> {
        match token {
            Token::Sign("(") => self.0.push((")", span)),
            Token::Sign("[") => self.0.push(("]", span)),
            Token::Sign(found @ (")" | "]")) => match self.0.pop() {
                Some((closer, _)) if closer == found => {}
                Some((closer, opener)) => {
                    let error = span.error(format!("expected `{closer}`, found `{found}`"));
                    return Err(error.related(opener, "to close this"));
                }
                None => return Err(span.error(format!("this `{found}` closes nothing"))),
            },
            _ => {}
        }
        Ok(())
    }
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(text) | Self::Sign(text) => write!(f, "`{text}`"),
            Self::Number(number) => write!(f, "`{number}`"),
            Self::Newline | Self::End => f.write_str("the end of the line"),
        }
    }
}
