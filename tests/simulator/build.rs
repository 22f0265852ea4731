//! Names the library `libcuda.so` inside, so that a client which opens it by its full path finds it again
//! under the driver's name. The file keeps its own name, or `cargo run` would prefer it to a real driver.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
    }
}
