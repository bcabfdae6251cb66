//! Any request or reply as a tree. `kafka-protocol`'s types show all their fields only through
//! `Debug`, so that text is what is read.

use std::fmt::Debug;

#[derive(Clone, Debug, PartialEq)]
pub enum Tree {
    /// A number, a truth value, an id, `None`, or a string in its quotes.
    Atom(String),
    Bytes(Vec<u8>),
    List(Vec<Tree>),
    Struct(Vec<(String, Tree)>),
}

impl Tree {
    pub fn of(value: &impl Debug) -> Self {
        let text = format!("{value:?}");
        let mut parser = Parser(&text);
        let tree = parser.tree();
        assert_eq!(parser.0, "", "this is left of {text}");
        tree
    }

    pub fn atom(&self, field: &str) -> Option<&str> {
        let Self::Struct(fields) = self else { return None };
        fields.iter().find_map(|(name, value)| match value {
            Self::Atom(atom) if name == field => Some(atom.as_str()),
            _ => None,
        })
    }
}

struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn take(&mut self, length: usize) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(length);
        taken
    }

    fn word(&mut self) -> &'a str {
        self.0 = self.0.trim_start();
        let end = self.0.find(|c: char| !c.is_alphanumeric() && !"-_.".contains(c));
        assert_ne!(end, Some(0), "a word was expected at {}", self.0);
        self.take(end.unwrap_or(self.0.len()))
    }

    fn quoted(&mut self) -> &'a str {
        let mut is_escaped = false;
        let end = self.0.find(|c| {
            let is_end = c == '"' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            is_end
        });
        let text = self.take(end.expect("a string ends"));
        self.take(1);
        text
    }

    fn until<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(item(self));
            self.eat(",");
        }
        items
    }

    fn tree(&mut self) -> Tree {
        if self.eat("b\"") {
            Tree::Bytes(unescape(self.quoted()))
        } else if self.eat("\"") {
            Tree::Atom(format!("\"{}\"", self.quoted()))
        } else if self.eat("[") {
            Tree::List(self.until("]", Self::tree))
        } else if self.eat("{") {
            Tree::Struct(self.until("}", |parser| {
                let name = parser.word().to_owned();
                parser.eat(":");
                (name, parser.tree())
            }))
        } else {
            let word = self.word();
            if self.eat("(") {
                self.until(")", Self::tree).remove(0)
            } else if self.0.starts_with(" {") {
                self.tree()
            } else {
                Tree::Atom(word.to_owned())
            }
        }
    }
}

fn unescape(text: &str) -> Vec<u8> {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    let digit = |byte: &u8| char::from(*byte).to_digit(16).unwrap() as u8;
    loop {
        let (byte, tail) = match rest {
            [] => return bytes,
            [b'\\', b'x', high, low, tail @ ..] => (digit(high) << 4 | digit(low), tail),
            [b'\\', b'n', tail @ ..] => (b'\n', tail),
            [b'\\', b'r', tail @ ..] => (b'\r', tail),
            [b'\\', b't', tail @ ..] => (b'\t', tail),
            [b'\\', b'0', tail @ ..] => (0, tail),
            [b'\\', byte, tail @ ..] | [byte, tail @ ..] => (*byte, tail),
        };
        bytes.push(byte);
        rest = tail;
    }
}
