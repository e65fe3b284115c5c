//! Sums up what JSON does not keep of a value: where it has a `Some`, and the names of its types.
//!
//! `Some(())` and `None` are both `null`, and two variants of an untagged enum can be the same object.
//! Such a value has another shape once it is read back. Order does not count, since a `HashSet` comes
//! back in any.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Serialize, Serializer, ser};
use serde_json::Error;

#[derive(Default, PartialEq, Eq)]
pub(super) struct Shape(u64);

impl Shape {
    pub(super) fn of(value: &impl Serialize) -> Option<Self> {
        let mut shape = Self::default();
        value.serialize(&mut shape).ok().map(|()| shape)
    }

    fn with(&mut self, name: &str) -> &mut Self {
        self.0 = self.0.wrapping_add(BuildHasherDefault::<DefaultHasher>::new().hash_one(name));
        self
    }
}

/// JSON keeps these as they are.
macro_rules! scalars {
    ($($method:ident($($type:ty)?)),+) => {$(
        fn $method(self $(, _: $type)?) -> Result<(), Error> {
            Ok(())
        }
    )+};
}

type Name = &'static str;

impl Serializer for &mut Shape {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    scalars! {
        serialize_bool(bool), serialize_i8(i8), serialize_i16(i16), serialize_i32(i32),
        serialize_i64(i64), serialize_i128(i128), serialize_u8(u8), serialize_u16(u16),
        serialize_u32(u32), serialize_u64(u64), serialize_u128(u128), serialize_f32(f32),
        serialize_f64(f64), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_none(), serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self.with("Some"))
    }

    fn serialize_unit_struct(self, name: Name) -> Result<(), Error> {
        self.with(name).serialize_unit()
    }

    fn serialize_unit_variant(self, name: Name, _: u32, variant: Name) -> Result<(), Error> {
        self.with(name).with(variant).serialize_unit()
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: Name,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self.with(name))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self.with(name).with(variant))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Result<Self, Error> {
        Ok(self.with(name))
    }

    fn serialize_tuple_variant(
        self,
        name: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Self, Error> {
        Ok(self.with(name).with(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct(self, name: Name, _: usize) -> Result<Self, Error> {
        Ok(self.with(name))
    }

    fn serialize_struct_variant(
        self,
        name: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Self, Error> {
        Ok(self.with(name).with(variant))
    }
}

macro_rules! compounds {
    ($($compound:ident { $($method:ident($($field:ty)?)),+ })+) => {$(
        impl ser::$compound for &mut Shape {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $field,)? value: &T) -> Result<(), Error> {
                value.serialize(&mut **self)
            })+

            fn end(self) -> Result<(), Error> {
                Ok(())
            }
        }
    )+};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(Name) }
    SerializeStructVariant { serialize_field(Name) }
}
