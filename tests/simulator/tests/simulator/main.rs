//! Drives the built library as a client would. No test needs NVIDIA's libraries, but one that compares with cuDNN.

mod harness;
mod rig;

mod arithmetic;
mod capture;
mod control_flow;
mod counts;
mod cudnn;
mod driver;
mod faults;
mod graphs;
mod hopper;
mod layouts;
mod ordering;
mod overlap;
mod streams;
