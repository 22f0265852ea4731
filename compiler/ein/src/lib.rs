//! The `.ein` language: tensors defined in index notation, one statement a line.
//!
//! **Internal to einfuse.** Nothing here is stable; use the `einfuse` crate.
//!
//! [`Program::parse`] resolves every name and checks what does not depend on sizes. Lowering knows no patterns:
//! a product is a `Map` and a sum is a `Reduce`, and the compiler finds what they mean.

mod diagnostic;
mod lexer;
pub mod limits;
mod lower;
mod parse;
mod syntax;

use einfuse_ir::{Builder, Result, Signature, Source, Value};

use crate::diagnostic::File;
pub use crate::diagnostic::nearest;
use crate::syntax::Module;

/// A program that has been read.
#[derive(Debug)]
pub struct Program {
    file: File,
    module: Module,
}

impl Program {
    /// Reads a file's contents. `path` is only shown in errors, each of which quotes the line at fault.
    pub fn parse(path: &str, contents: &[u8]) -> Result<Self> {
        limits::BYTES.check(contents.len()).map_err(|error| error.at(path))?;
        // It follows a byte order mark. What it cannot read is harmless in a comment, and an error to the lexer.
        let (text, _, _) = encoding_rs::UTF_8.decode(contents);
        let file = File { path: path.into(), text: text.replace("\r\n", "\n").replace('\r', "\n") };
        let module = parse::module(&file.text).map_err(|diagnostic| file.report(&diagnostic))?;
        Ok(Self { file, module })
    }
}

impl Source for Program {
    fn signature(&self) -> &Signature {
        &self.module.signature
    }

    fn emit(&self, builder: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>> {
        lower::module(&self.module, builder, inputs).map_err(|diagnostic| self.file.report(&diagnostic))
    }
}
