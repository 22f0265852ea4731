//! Errors that point at the source.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use einfuse_ir::Error;

pub type Result<T> = std::result::Result<T, Box<Diagnostic>>;

/// A range of bytes in the decoded text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn to(self, last: Self) -> Self {
        Self { start: self.start, end: last.end }
    }

    pub fn error(self, message: impl Into<String>) -> Box<Diagnostic> {
        let message = message.into();
        Box::new(Diagnostic { span: self, message, related: None, help: None, is_unsupported: false })
    }
}

#[derive(Debug)]
pub struct Diagnostic {
    span: Span,
    message: String,
    related: Option<(Span, &'static str)>,
    help: Option<String>,
    /// Whether the program is valid, but past a limit.
    is_unsupported: bool,
}

impl Diagnostic {
    pub fn help(mut self: Box<Self>, help: impl Into<String>) -> Box<Self> {
        self.help = Some(help.into());
        self
    }

    pub fn related(mut self: Box<Self>, span: Span, label: &'static str) -> Box<Self> {
        self.related = Some((span, label));
        self
    }

    /// Offers the name that `typed` is a slip for, in place of any other help.
    pub fn suggest<'a>(self: Box<Self>, typed: &str, names: impl IntoIterator<Item = &'a str>) -> Box<Self> {
        match nearest(typed, names) {
            Some(name) => self.help(format!("did you mean `{name}`?")),
            None => self,
        }
    }
}

/// The name that `typed` is most likely a slip for, if any is close.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const LONGEST: usize = 200;
    let typed = Some(typed.to_lowercase()).filter(|typed| typed.len() <= LONGEST)?;
    let allowed = (typed.chars().count() + 1) / 3;
    let names = names.into_iter().filter(|name| name.len() <= 2 * LONGEST);
    let distances = names.map(|name| (strsim::osa_distance(&typed, &name.to_lowercase()), name));
    distances
        .filter(|found| found.0 <= allowed)
        .min_by_key(|found| (found.0, found.1.len().abs_diff(typed.len())))
        .map(|found| found.1)
}

/// Places one of the builder's errors in the source.
pub trait At<T> {
    fn at(self, span: Span) -> Result<T>;
}

impl<T> At<T> for einfuse_ir::Result<T> {
    fn at(self, span: Span) -> Result<T> {
        self.map_err(|error| {
            let mut diagnostic = span.error(error.to_string());
            diagnostic.is_unsupported = matches!(error.root(), Error::Unsupported(_));
            diagnostic
        })
    }
}

#[derive(Debug)]
pub struct File {
    pub path: String,
    pub text: String,
}

impl File {
    pub fn report(&self, diagnostic: &Diagnostic) -> Error {
        let Diagnostic { span, message, related, help, is_unsupported } = diagnostic;
        let related =
            related.map(|(span, label)| AnnotationKind::Context.span(span.start..span.end).label(label));
        let snippet = Snippet::source(&self.text)
            .path(&self.path)
            .annotation(AnnotationKind::Primary.span(span.start..span.end))
            .annotations(related);
        let group = Group::with_title(Level::ERROR.no_name().primary_title(message))
            .element(snippet)
            .elements(help.iter().map(|help| Level::HELP.message(help)));
        let text = Renderer::plain().render(&[group]);
        if *is_unsupported { Error::Unsupported(text) } else { Error::Invalid(text) }
    }
}
