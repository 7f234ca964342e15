//! PTX's fundamental types, such as `.s32` and `.f64`, and how a register's bits are read as one.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TypeClass {
    /// Also untyped bits, and predicates.
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ScalarType {
    pub class: TypeClass,
    /// One for a predicate.
    pub bits: u32,
    /// The low `bits` bits.
    mask: u64,
    /// Zero unless the type is a signed integer.
    sign_bit: u64,
}

impl ScalarType {
    pub fn new(class: TypeClass, bits: u32) -> Self {
        let sign_bit = if class == TypeClass::Signed { 1 << (bits - 1) } else { 0 };
        Self { class, bits, mask: low_bits_mask(bits.into()), sign_bit }
    }

    pub fn parse(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self::new(TypeClass::Unsigned, 1));
        }
        let (letter, digits) = name.split_at_checked(1)?;
        let class = match letter {
            "b" | "u" => TypeClass::Unsigned,
            "s" => TypeClass::Signed,
            "f" => TypeClass::Float,
            _ => return None,
        };
        match digits.parse() {
            Ok(bits @ (8 | 16 | 32 | 64)) => Some(Self::new(class, bits)),
            _ => None,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    /// The value's bits, extended to 64 by its sign or by zeros.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        self.order_key(value).wrapping_sub(self.sign_bit)
    }

    /// An unsigned number that compares with others as the integer does.
    #[inline(always)]
    pub fn order_key(self, value: u64) -> u64 {
        value & self.mask ^ self.sign_bit
    }

    /// The integer, in a type that holds every signed and unsigned one.
    #[inline(always)]
    pub fn to_integer(self, value: u64) -> i128 {
        i128::from(self.order_key(value)) - i128::from(self.sign_bit)
    }
}

/// The lowest `count` bits, or all 64.
#[inline(always)]
pub fn low_bits_mask(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}
