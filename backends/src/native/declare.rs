//! One declaration of a C interface, from which come both the bindings and the ABI check.

/// A field of `N` bytes whose C type is a struct without a name. It is left zero.
#[cfg(feature = "cuda")]
pub(crate) type Unnamed<const N: usize> = [u8; N];

/// Declares a library's types, constants, structs and functions under their C names.
///
/// The functions become methods of `Api`, whose results go through the `Api::translate` that the
/// caller writes. A missing optional function answers `Unsupported`. Structs are plain data, and
/// their default is all zeroes.
macro_rules! declare {
    (
        result $result:ident;
        types { $($alias:ident = $target:ty;)* }
        constants { $($constant:ident: $kind:ty = $value:expr;)* }
        structs { $($record:ident { $($field:ident: $field_type:ty),* })* }
        required { $(fn $name:ident($($arg:ident: $arg_type:ty),*);)* }
        optional { $(fn $extra:ident($($extra_arg:ident: $extra_type:ty),*);)* }
    ) => {
        pub type $result = i32;
        $(pub type $alias = $target;)*
        $(pub const $constant: $kind = $value;)*

        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $record { $(pub $field: $field_type,)* }

            impl Default for $record {
                fn default() -> Self {
                    // SAFETY: integers, raw pointers and arrays of them may all be zero.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub struct Api {
            $($name: unsafe extern "C" fn($($arg_type),*) -> $result,)*
            $($extra: Option<unsafe extern "C" fn($($extra_type),*) -> $result>,)*
        }

        #[allow(clippy::too_many_arguments, reason = "the vendor chose them")]
        #[allow(dead_code, reason = "a few are called through their field, for the raw result")]
        impl Api {
            /// Resolves every function, or names the first required one that is missing.
            fn resolve(library: &$crate::native::library::Library) -> Result<Self, String> {
                // SAFETY: the ABI check compares each of these signatures with the vendor's header.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name))?,)*
                        $($extra: library.function(stringify!($extra)).ok(),)*
                    })
                }
            }

            $(
                pub unsafe fn $name(&self, $($arg: $arg_type),*) -> hostpin_hal::Result<()> {
                    // SAFETY: the caller keeps the vendor's rules for this function.
                    self.translate(stringify!($name), unsafe { (self.$name)($($arg),*) })
                }
            )*

            $(
                pub unsafe fn $extra(
                    &self,
                    $($extra_arg: $extra_type),*
                ) -> hostpin_hal::Result<()> {
                    let call = stringify!($extra);
                    let function = self.$extra.ok_or(hostpin_hal::Error::Unsupported(call))?;
                    // SAFETY: the caller keeps the vendor's rules for this function.
                    self.translate(call, unsafe { function($($extra_arg),*) })
                }
            )*
        }

        #[cfg(test)]
        pub fn claims() -> Vec<$crate::native::abi::Claim> {
            use $crate::native::abi::Claim;
            let result = stringify!($result);
            vec![
                Claim::alias::<$result>(result, "i32"),
                $(Claim::alias::<$alias>(stringify!($alias), stringify!($target)),)*
                $(Claim::constant(stringify!($constant), $constant),)*
                $(
                    Claim::record::<$record>(stringify!($record)),
                    $(Claim::field(
                        stringify!($record),
                        stringify!($field),
                        std::mem::offset_of!($record, $field),
                        stringify!($field_type),
                    ),)*
                )*
                $(Claim::function(stringify!($name), result, &[$(stringify!($arg_type)),*]),)*
                $(Claim::function(stringify!($extra), result, &[$(stringify!($extra_type)),*]),)*
            ]
        }
    };
}

pub(crate) use declare;
