//! What every back end tells of its schedule.

/// One kernel or library call of a step.
#[derive(Clone, Debug, PartialEq)]
pub struct LaunchSummary {
    /// A kernel or a library, such as `flash_attention` or `cublaslt`.
    pub name: &'static str,
    /// Why it was chosen.
    pub reason: String,
    /// [`Hardware::floor_us`](crate::Hardware::floor_us) of its work. It is not a measurement.
    pub floor_us: f64,
    /// For a kernel of ours: its blocks on a GPU, or its tasks on the CPU.
    pub blocks: Option<i64>,
}
