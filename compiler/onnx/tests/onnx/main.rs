//! Small models, built here, through the front end and the float64 reference.

mod attention;
mod author;
mod files;
mod graphs;
mod images;
mod lengths;
mod manual;
mod operators;
mod robustness;
mod rounded;
