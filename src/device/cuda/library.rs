//! NVIDIA's libraries beside the driver, loaded at run time.
//!
//! cudarc's bindings never try the names that NVIDIA's wheels use, so these are our own.

/// Declares `Functions`, with a field for each of these C functions.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Functions {
            /// From the first of `files` that loads, if any does.
            fn load(files: &[&str]) -> Option<Result<Self, libloading::Error>> {
                // SAFETY: loading NVIDIA's library runs only its own initialisers.
                let library = files.iter().find_map(|name| unsafe { libloading::Library::new(*name) }.ok())?;
                let library: &'static libloading::Library = Box::leak(Box::new(library));
                // SAFETY: the signatures are the header's, and the library is never closed.
                Some((|| unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)+ }) })())
            }
        }
    };
}
pub(super) use functions;
