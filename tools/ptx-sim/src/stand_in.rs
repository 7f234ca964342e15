//! Running a test's child process on the interpreter.

use std::io;
use std::process::Command;

/// Makes `command` find the interpreter as its CUDA driver, with `devices` GPUs of `arch`.
///
/// Call it from a test that depends on this crate: Cargo then leaves the shared library beside the test's binary.
pub fn stand_in<'a>(command: &'a mut Command, arch: &str, devices: usize) -> io::Result<&'a mut Command> {
    let folder = std::env::current_exe()?.with_file_name("ptx-sim");
    std::fs::create_dir_all(&folder)?;
    #[cfg(unix)]
    for name in ["libcuda.so", "libcublasLt.so.13", "libnccl.so.2", "libnvidia-ml.so.1"] {
        if let Err(cause) = std::os::unix::fs::symlink("../libptx_sim.so", folder.join(name))
            && cause.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(cause);
        }
    }
    Ok(command.env("LD_LIBRARY_PATH", folder).env("PTX_SIM_ARCH", arch).env("PTX_SIM_DEVICES", devices.to_string()))
}
