//! Sketches the JSON that a type reads, as in `{"Ok": {"id": text}} or {"Err": null}`.
//!
//! A `Deserialize` says what it wants only one level at a time, and may refuse any value that is made up
//! for it. So none is made up: each pass leads it down one path, notes what it asks for there, and fails.

use std::{cell::Cell, iter::once};

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Visitor,
    value::{Error, MapDeserializer, SeqDeserializer},
};

/// These end the sketch of a type that is huge, or that contains itself.
const MOST_LEVELS: usize = 6;
const MOST_PASSES: usize = 200;
/// It stands for a part of which the type says nothing.
const UNKNOWN: &str = "…";

type Names = &'static [&'static str];

#[derive(Clone, Copy)]
enum Wanted {
    Scalar(&'static str),
    Option,
    List,
    Tuple(usize),
    Struct(Names),
    Enum(Names),
    UnitVariant,
}

pub(super) fn sketch<T: DeserializeOwned>() -> String {
    Sketcher { read: |guide| drop(T::deserialize(guide)), passes: 0 }.at(&[])
}

struct Sketcher {
    read: fn(Guide<'_>),
    passes: usize,
}

impl Sketcher {
    fn wanted(&mut self, path: &[usize]) -> Wanted {
        let found = Cell::new(Wanted::Scalar(UNKNOWN));
        self.passes += 1;
        if path.len() <= MOST_LEVELS && self.passes <= MOST_PASSES {
            (self.read)(Guide { path, found: &found });
        }
        found.get()
    }

    fn at(&mut self, path: &[usize]) -> String {
        let child = |index: usize| [path, &[index]].concat();
        match self.wanted(path) {
            Wanted::Scalar(name) => name.into(),
            Wanted::UnitVariant => UNKNOWN.into(),
            Wanted::Option => format!("{} or null", self.at(&child(0))),
            Wanted::List => format!("[{}, {UNKNOWN}]", self.at(&child(0))),
            // Only its first member can be reached without a value.
            Wanted::Tuple(length) => {
                let rest = format!(", {UNKNOWN}").repeat(length.saturating_sub(1));
                format!("[{}{rest}]", self.at(&child(0)))
            }
            Wanted::Struct(fields) => {
                let field = |(index, name)| format!("{name:?}: {}", self.at(&child(index)));
                let fields: Vec<_> = fields.iter().enumerate().map(field).collect();
                format!("{{{}}}", fields.join(", "))
            }
            Wanted::Enum(variants) => {
                let variant = |(index, name)| match self.wanted(&child(index)) {
                    Wanted::UnitVariant => format!("{name:?}"),
                    _ => format!("{{{name:?}: {}}}", self.at(&child(index))),
                };
                variants.iter().enumerate().map(variant).collect::<Vec<_>>().join(" or ")
            }
        }
    }
}

/// Each number of `path` chooses a field or a variant.
#[derive(Clone, Copy)]
struct Guide<'a> {
    path: &'a [usize],
    found: &'a Cell<Wanted>,
}

impl Guide<'_> {
    /// Takes the next turn. At the end of the path, it notes what is `wanted` and ends the pass.
    fn turn(self, wanted: Wanted) -> Result<(usize, Self), Error> {
        match self.path.split_first() {
            Some((&index, path)) => Ok((index, Self { path, ..self })),
            None => self.end(wanted),
        }
    }

    fn turn_by_name(self, wanted: Wanted, names: Names) -> Result<(&'static str, Self), Error> {
        let (index, guide) = self.turn(wanted)?;
        Ok((names.get(index).copied().unwrap_or_default(), guide))
    }

    fn end<T>(self, wanted: Wanted) -> Result<T, Error> {
        self.found.set(wanted);
        Err(de::Error::custom("the pass is over"))
    }
}

macro_rules! scalars {
    ($($name:expr => $($method:ident)+;)+) => {$($(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            self.end(Wanted::Scalar($name))
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Guide<'_> {
    type Error = Error;

    scalars! {
        UNKNOWN => deserialize_any deserialize_ignored_any deserialize_identifier;
        "true or false" => deserialize_bool;
        "integer" => deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
            deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128;
        "number" => deserialize_f32 deserialize_f64;
        "text" => deserialize_char deserialize_str deserialize_string;
        "[integer, …]" => deserialize_bytes deserialize_byte_buf;
        "null" => deserialize_unit;
        "{…}" => deserialize_map;
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, to: V) -> Result<V::Value, Error> {
        self.deserialize_unit(to)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        to: V,
    ) -> Result<V::Value, Error> {
        to.visit_newtype_struct(self)
    }

    fn deserialize_option<V: Visitor<'de>>(self, to: V) -> Result<V::Value, Error> {
        to.visit_some(self.turn(Wanted::Option)?.1)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, to: V) -> Result<V::Value, Error> {
        to.visit_seq(SeqDeserializer::new(once(self.turn(Wanted::List)?.1)))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, to: V) -> Result<V::Value, Error> {
        to.visit_seq(SeqDeserializer::new(once(self.turn(Wanted::Tuple(length))?.1)))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        to: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, to)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: Names,
        to: V,
    ) -> Result<V::Value, Error> {
        to.visit_map(MapDeserializer::new(once(self.turn_by_name(Wanted::Struct(fields), fields)?)))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: Names,
        to: V,
    ) -> Result<V::Value, Error> {
        let (name, guide) = self.turn_by_name(Wanted::Enum(variants), variants)?;
        to.visit_enum(Variant(name, guide))
    }
}

impl<'de> IntoDeserializer<'de, Error> for Guide<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Variant<'a>(&'static str, Guide<'a>);

impl<'de, 'a> de::EnumAccess<'de> for Variant<'a> {
    type Error = Error;
    type Variant = Guide<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Guide<'a>), Error> {
        Ok((seed.deserialize(de::value::StrDeserializer::<Error>::new(self.0))?, self.1))
    }
}

impl<'de> de::VariantAccess<'de> for Guide<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.end(Wanted::UnitVariant)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, to: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, to)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, to: V) -> Result<V::Value, Error> {
        self.deserialize_struct("", fields, to)
    }
}
