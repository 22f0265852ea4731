//! Splits PTX into words and marks.

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

/// A word keeps its dots and double colons, so an opcode with all its modifiers is one token.
pub fn tokens(source: &str) -> Vec<Token<'_>> {
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%' | b'.');
    let (mut tokens, mut rest, mut line) = (Vec::new(), source, 1);
    while let Some(first) = rest.chars().next() {
        let through =
            |start: usize, end: &str| rest[start..].find(end).map_or(rest.len(), |at| start + at + end.len());
        let (length, keep) = match rest.as_bytes() {
            [b'/', b'/', ..] => (through(2, "\n"), false),
            [b'/', b'*', ..] => (through(2, "*/"), false),
            [b'"', ..] => (through(1, "\""), true),
            bytes if in_word(bytes[0]) => {
                let mut end = 1;
                loop {
                    match bytes[end..] {
                        [b':', b':', ..] => end += 2,
                        [byte, ..] if in_word(byte) => end += 1,
                        _ => break (end, true),
                    }
                }
            }
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        let text;
        (text, rest) = rest.split_at(length);
        if keep {
            tokens.push(Token { text, line });
        } else {
            line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        }
    }
    tokens
}
