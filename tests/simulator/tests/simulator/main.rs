//! Drives the built library as a client would. No test needs NVIDIA's libraries, but one that compares with cuDNN.

mod harness;

mod arithmetic;
mod control_flow;
mod counts;
mod cudnn;
mod driver;
mod faults;
mod hopper;
mod layouts;
mod ordering;
