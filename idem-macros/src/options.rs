//! Parses the attribute's arguments, one option at a time. The runtime has their defaults, and the
//! rules for combining them.

use proc_macro2::Span;
use syn::{
    Error, Expr, ExprLit, Ident, Lit, LitStr, Path, Result, Token,
    ext::IdentExt,
    parse::{Parse, ParseStream},
    parse_quote,
};

use crate::{duration, suggest};

/// Each option, with a value to show in messages.
const OPTIONS: [(&str, &str); 20] = [
    ("ttl", "\"24h\""),
    ("scope", "\"user\""),
    ("key", "\"required\""),
    ("header", "\"Idempotency-Key\""),
    ("path", "\"/orders\""),
    ("window", "\"5m\""),
    ("fingerprint", "\"request\""),
    ("lease", "\"30s\""),
    ("wait", "\"10s\""),
    ("stream", "\"5m\""),
    ("deadline", "\"20h\""),
    ("keep", "\"final\""),
    ("correction", "\"allow\""),
    ("on_crash", "\"retry\""),
    ("on_store_error", "\"refuse\""),
    ("on_missing_key", "\"run\""),
    ("cookies", "\"replay\""),
    ("preset", "\"webhook\""),
    ("inner", "my_handler_inner"),
    ("crate", "::idem_runtime"),
];

/// The longest header name that fits the runtime's `Header` type.
pub const HEADER_BYTES: usize = 64;

/// A closed set of string values.
pub trait Keyword: Copy + 'static {
    const ALL: &[(&str, Self)];
    /// The runtime's type for an expression in place of a keyword, if the option takes one.
    const COMPUTED: &str;

    /// The runtime's type for this value, such as `KeepAll`.
    fn type_name(self) -> &'static str;
}

macro_rules! keywords {
    ($($name:ident { $($variant:ident = $word:literal),+ })+) => {$(
        #[derive(Clone, Copy)]
        pub enum $name { $($variant),+ }

        impl Keyword for $name {
            const ALL: &[(&str, Self)] = &[$(($word, Self::$variant)),+];
            const COMPUTED: &str = concat!(stringify!($name), "Computed");

            fn type_name(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!(stringify!($name), stringify!($variant))),+
                }
            }
        }
    )+};
}

keywords! {
    Scope { User = "user", Tenant = "tenant", Global = "global" }
    Key { Required = "required", Optional = "optional", Derived = "derived" }
    Fingerprint { Request = "request", None = "none" }
    Keep { Final = "final", Success = "success", Only2xx = "2xx", All = "all" }
    Correction { Refuse = "refuse", Allow = "allow" }
    OnMissingKey { Refuse = "refuse", Run = "run" }
    Cookies { Drop = "drop", Replay = "replay" }
    Preset { Webhook = "webhook", Form = "form" }
    OnCrash { Retry = "retry", Refuse = "refuse" }
    OnStoreError { Refuse = "refuse", Run = "run" }
}

/// The value of an option that takes a keyword or an expression.
pub enum Source<K> {
    Keyword(K, Span),
    Expression(Box<Expr>),
}

impl<K: Keyword> Source<K> {
    /// The runtime's type for this value.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Keyword(keyword, _) => keyword.type_name(),
            Self::Expression(_) => K::COMPUTED,
        }
    }

    pub fn expression(&self) -> Option<&Expr> {
        match self {
            Self::Keyword(..) => None,
            Self::Expression(expression) => Some(expression),
        }
    }
}

/// The value of an option that is a duration.
pub enum Time {
    Millis(u64),
    Expression(Box<Expr>),
}

/// What the user wrote.
#[derive(Default)]
pub struct Options {
    /// Each under its option's name.
    pub durations: Vec<(Ident, Time)>,
    pub scope: Option<Source<Scope>>,
    pub key: Option<Source<Key>>,
    pub header: Option<String>,
    pub path: Option<Expr>,
    pub fingerprint: Option<Source<Fingerprint>>,
    pub keep: Option<Keep>,
    pub correction: Option<Correction>,
    pub on_missing_key: Option<OnMissingKey>,
    pub cookies: Option<Cookies>,
    pub preset: Option<Preset>,
    pub on_crash: Option<OnCrash>,
    pub on_store_error: Option<OnStoreError>,
    pub inner: Option<Ident>,
    runtime: Option<Path>,
    /// The name of each option that was written.
    pub written: Vec<Ident>,
}

impl Options {
    /// The path of the runtime's crate.
    pub fn runtime(&self) -> Path {
        self.runtime.clone().unwrap_or_else(|| parse_quote!(::idem_runtime))
    }

    pub fn key_expression(&self) -> Option<&Expr> {
        self.key.as_ref()?.expression()
    }

    pub fn fingerprint_expression(&self) -> Option<&Expr> {
        self.fingerprint.as_ref()?.expression()
    }

    pub fn computed_durations(&self) -> impl Iterator<Item = (&Ident, &Expr)> {
        self.durations.iter().filter_map(|(option, time)| match time {
            Time::Millis(_) => None,
            Time::Expression(expression) => Some((option, &**expression)),
        })
    }

    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        let scope = self.scope.as_ref().and_then(Source::expression);
        let others =
            [scope, self.key_expression(), self.fingerprint_expression(), self.path.as_ref()];
        others.into_iter().flatten().chain(self.computed_durations().map(|(_, value)| value))
    }

    fn set(&mut self, name: &Ident, input: ParseStream) -> Result<()> {
        let word = name.to_string();
        let Some((_, example)) = OPTIONS.iter().find(|(option, _)| *option == word) else {
            let known = OPTIONS.map(|(option, _)| option);
            let advice = suggest::instead_of(&word, &known, |option| format!("`{option}`"));
            return Err(Error::new(name.span(), format!("unknown option `{word}`: {advice}")));
        };
        if self.written.contains(name) {
            return Err(Error::new(name.span(), format!("`{word}` is given twice: remove one")));
        }
        let usage = format!("write `{word} = {example}`");
        if input.parse::<Token![=]>().is_err() || input.is_empty() || input.peek(Token![,]) {
            return Err(Error::new(name.span(), format!("`{word}` needs a value: {usage}")));
        }
        let wrong = |kind, error: Error| {
            Error::new(error.span(), format!("`{word}` takes {kind}: {usage}"))
        };
        let string = || input.parse::<LitStr>().map_err(|error| wrong("a string", error));
        match word.as_str() {
            "ttl" | "window" | "lease" | "wait" | "stream" | "deadline" => {
                self.durations.push((name.clone(), time(input.parse()?, &word, &usage)?));
            }
            "header" => self.header = Some(header(&string()?, &usage)?),
            "path" => self.path = Some(path(input.parse()?, &usage)?),
            "keep" => self.keep = Some(keyword(&string()?, &word)?),
            "correction" => self.correction = Some(keyword(&string()?, &word)?),
            "on_missing_key" => self.on_missing_key = Some(keyword(&string()?, &word)?),
            "cookies" => self.cookies = Some(keyword(&string()?, &word)?),
            "preset" => self.preset = Some(keyword(&string()?, &word)?),
            "on_crash" => self.on_crash = Some(keyword(&string()?, &word)?),
            "on_store_error" => self.on_store_error = Some(keyword(&string()?, &word)?),
            "scope" => self.scope = Some(source(input.parse()?, &word, &usage)?),
            "key" => self.key = Some(source(input.parse()?, &word, &usage)?),
            "fingerprint" => self.fingerprint = Some(source(input.parse()?, &word, &usage)?),
            "inner" => self.inner = Some(input.parse().map_err(|e| wrong("a bare name", e))?),
            _ => self.runtime = Some(input.parse().map_err(|error| wrong("a bare path", error))?),
        }
        self.written.push(name.clone());
        Ok(())
    }
}

impl Parse for Options {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut options = Self::default();
        while !input.is_empty() {
            let name = Ident::parse_any(input).map_err(|error| {
                Error::new(error.span(), "options have names: write one such as `ttl = \"24h\"`")
            })?;
            options.set(&name, input)?;
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(options)
    }
}

/// `macro_rules!` wraps what it substitutes in a group without delimiters.
fn ungrouped(value: Expr) -> Expr {
    match value {
        Expr::Group(group) => ungrouped(*group.expr),
        value => value,
    }
}

fn time(value: Expr, option: &str, usage: &str) -> Result<Time> {
    match ungrouped(value) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => match duration::millis(&text.value()) {
            Ok(0) if option != "wait" => Err(format!("`{option}` cannot be zero: {usage}")),
            millis => millis.map(Time::Millis),
        }
        .map_err(|message| Error::new(text.span(), message)),
        Expr::Lit(constant) => Err(Error::new_spanned(
            constant,
            format!("`{option}` takes a string or a `Duration`: {usage}"),
        )),
        expression => Ok(Time::Expression(Box::new(expression))),
    }
}

fn path(value: Expr, usage: &str) -> Result<Expr> {
    let value = ungrouped(value);
    let Expr::Lit(ExprLit { lit, .. }) = &value else { return Ok(value) };
    let message = match lit {
        Lit::Str(text) if text.value().contains('{') => format!(
            "this text would be the path of every request: to fill in the route's parameters, \
             write `path = format!({:?})`",
            text.value()
        ),
        Lit::Str(text) if text.value().starts_with('/') && !text.value().contains('?') => {
            return Ok(value);
        }
        _ => format!("a path starts with `/` and has no query: {usage}"),
    };
    Err(Error::new(lit.span(), message))
}

fn header(text: &LitStr, usage: &str) -> Result<String> {
    let name = text.value();
    // The `token` rule of RFC 9110.
    let allowed = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
    if (1..=HEADER_BYTES).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(name);
    }
    let rule = format!("a header's name has 1 to {HEADER_BYTES} letters, digits and hyphens");
    Err(Error::new(text.span(), format!("{rule}: {usage}")))
}

fn keyword<K: Keyword>(text: &LitStr, option: &str) -> Result<K> {
    let word = text.value();
    if let Some((_, keyword)) = K::ALL.iter().find(|(known, _)| *known == word) {
        return Ok(*keyword);
    }
    let known: Vec<_> = K::ALL.iter().map(|(known, _)| *known).collect();
    let advice = suggest::instead_of(&word, &known, |known| format!("{known:?}"));
    Err(Error::new(text.span(), format!("{word:?} is not a value of `{option}`: {advice}")))
}

fn source<K: Keyword>(value: Expr, option: &str, usage: &str) -> Result<Source<K>> {
    match ungrouped(value) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => {
            Ok(Source::Keyword(keyword(&text, option)?, text.span()))
        }
        Expr::Lit(constant) => Err(Error::new_spanned(
            constant,
            format!(
                "a constant `{option}` is the same for every request: {usage}, or an expression \
                 over the handler's arguments"
            ),
        )),
        expression => Ok(Source::Expression(Box::new(expression))),
    }
}
