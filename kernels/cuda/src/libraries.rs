//! The libraries that selection may give steps to.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Availability {
    #[default]
    Available,
    /// With the reason, such as that it is turned off.
    Unavailable(String),
}

/// The default is a usual installation, with the default options.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Libraries {
    pub cublaslt: Availability,
    pub cudnn: Availability,
    /// Whether attention and its gradients are offered to cuDNN, as convolutions are.
    pub cudnn_attention: bool,
}
