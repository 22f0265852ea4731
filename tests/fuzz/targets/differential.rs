#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    einfuse_fuzz::differential(data);
});
