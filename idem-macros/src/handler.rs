//! The annotated function. Its body stays as tokens, so a half-typed one keeps editor completion.

use proc_macro2::{Group, TokenStream};
use quote::{ToTokens, quote};
use syn::{
    Attribute, Error, FnArg, Ident, Pat, PatIdent, PatType, Result, Signature, Visibility,
    parse::{Parse, ParseStream},
    visit_mut::{self, VisitMut},
};

#[derive(Clone)]
pub struct Handler {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub signature: Signature,
    pub body: Group,
}

impl Handler {
    pub fn arguments(&self) -> impl Iterator<Item = &PatType> {
        self.signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(argument) => Some(argument),
            FnArg::Receiver(_) => None,
        })
    }

    /// Every name that the arguments' patterns bind.
    pub fn bindings(&self) -> Vec<Ident> {
        self.arguments().flat_map(|argument| Borrowed::new(&argument.pat).names).collect()
    }
}

impl Parse for Handler {
    fn parse(input: ParseStream) -> Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        let start = input.span();
        let misplaced = |_| {
            Error::new(start, "`#[idempotent]` goes on an axum handler: an `async fn` with a body")
        };
        let signature = input.parse().map_err(misplaced)?;
        let body = input.parse().map_err(misplaced)?;
        Ok(Self { attributes, visibility, signature, body })
    }
}

impl ToTokens for Handler {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { attributes, visibility, signature, body } = self;
        tokens.extend(quote!(#(#attributes)* #visibility #signature #body));
    }
}

/// An argument's pattern without `mut` and `ref`, which can match a reference to the argument.
pub struct Borrowed {
    pub pattern: Pat,
    pub names: Vec<Ident>,
}

impl Borrowed {
    pub fn new(pattern: &Pat) -> Self {
        struct Strip(Vec<Ident>);

        impl VisitMut for Strip {
            fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
                binding.by_ref = None;
                binding.mutability = None;
                self.0.push(binding.ident.clone());
                visit_mut::visit_pat_ident_mut(self, binding);
            }
        }

        let mut pattern = pattern.clone();
        let mut strip = Strip(Vec::new());
        strip.visit_pat_mut(&mut pattern);
        Self { pattern, names: strip.0 }
    }
}
