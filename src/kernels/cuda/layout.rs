//! Structs that Rust passes to CUDA kernels, and the check that both languages lay them out alike.
//!
//! `ptx/refresh` has nvcc compute the offset and size of every field of every kernel's argument, and writes them to
//! `ptx/layouts.rs`. [`kernel_argument`] declares the Rust struct of the same name, and stops the build if rustc
//! places a field differently. `tests/api/gpu/argument_layouts.rs` checks that the table still describes `cuda/`.

/// One struct of `cuda/`, as nvcc lays it out.
pub struct Layout {
    /// In bytes, with any padding.
    pub size: usize,
    pub fields: &'static [Field],
}

/// A field's name, and its offset and size in bytes.
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

impl Layout {
    /// Whether one of the fields equals `wanted`. Iterators and `==` are not available at compile time.
    pub const fn contains(&self, wanted: Field) -> bool {
        let mut remaining = self.fields;
        while let [field, later @ ..] = remaining {
            if field.offset == wanted.offset {
                return field.size == wanted.size && is_same_name(field.name, wanted.name);
            }
            remaining = later;
        }
        false
    }
}

const fn is_same_name(in_cuda: &str, in_rust: &str) -> bool {
    let mut in_cuda = in_cuda.as_bytes();
    let mut in_rust = in_rust.as_bytes();
    while let ([a, cuda_tail @ ..], [b, rust_tail @ ..]) = (in_cuda, in_rust)
        && *a == *b
    {
        in_cuda = cuda_tail;
        in_rust = rust_tail;
    }
    in_cuda.is_empty() && in_rust.is_empty()
}

/// A [`Layout`] for each argument struct of `cuda/`, under the struct's name.
#[allow(non_upper_case_globals, dead_code)]
pub mod nvcc {
    use super::{Field, Layout};
    include!("../../../ptx/layouts.rs");
}

/// A kernel's argument, or a field of one. Structs implement it through [`kernel_argument`].
pub trait KernelArgument: Sized {
    /// Writes the value at the start of `bytes`. Padding is neither read nor written.
    fn write_to(&self, bytes: &mut [u8]);

    /// The value as the driver takes it, with zeros for padding.
    fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; size_of::<Self>()];
        self.write_to(&mut bytes);
        bytes
    }
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl KernelArgument for $number {
            fn write_to(&self, bytes: &mut [u8]) {
                bytes[..size_of::<Self>()].copy_from_slice(&self.to_ne_bytes());
            }
        }
    )+};
}

// A size or an index is a `usize` here and an `i64` in CUDA. A device address is a `u64` here and a pointer there.
numbers!(usize, u64, i64, u32, i32, f32, f64);

impl KernelArgument for bool {
    fn write_to(&self, bytes: &mut [u8]) {
        bytes[0] = u8::from(*self);
    }
}

impl<T: KernelArgument, const N: usize> KernelArgument for [T; N] {
    fn write_to(&self, bytes: &mut [u8]) {
        for (item, item_bytes) in self.iter().zip(bytes.chunks_mut(size_of::<T>())) {
            item.write_to(item_bytes);
        }
    }
}

/// Declares `#[repr(C)]` structs that mirror their namesakes in `cuda/`, and checks each field at compile time.
macro_rules! kernel_argument {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),+
        }

        impl $crate::kernels::cuda::layout::KernelArgument for $name {
            fn write_to(&self, bytes: &mut [u8]) {
                $(self.$field.write_to(&mut bytes[std::mem::offset_of!(Self, $field)..]);)+
            }
        }

        // CUDA runs only on 64-bit hosts.
        #[cfg(target_pointer_width = "64")]
        const _: () = {
            use $crate::kernels::cuda::layout::{Field, nvcc};
            $(assert!(
                nvcc::$name.contains(Field {
                    name: stringify!($field),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                }),
                concat!(
                    stringify!($name), ".", stringify!($field),
                    " does not have the offset and size that it has in CUDA; see ptx/layouts.rs"
                ),
            );)+
            assert!(
                nvcc::$name.fields.len() == [$(stringify!($field)),+].len() && nvcc::$name.size == size_of::<$name>(),
                concat!(stringify!($name), " has other fields or another size in CUDA; see ptx/layouts.rs"),
            );
        };
    )+};
}
pub(crate) use kernel_argument;
