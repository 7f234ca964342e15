//! `ottava check` compares what a device computes with the CPU's scalar code, and `ottava report` lists what can run.

mod command;
mod formats;
mod operations;
mod probes;
mod report;
mod workloads;

pub use command::CheckCommand;
pub use report::ReportCommand;
