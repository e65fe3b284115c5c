//! Says what to write instead of a word that is not known.

/// Names the known word that is nearest to `word`, or all of them when none is near.
pub fn instead_of(word: &str, known: &[&str], quote: fn(&str) -> String) -> String {
    let word = word.trim().to_lowercase();
    let nearest = known
        .iter()
        .map(|candidate| (strsim::jaro(&word, candidate), candidate))
        .filter(|(likeness, _)| *likeness > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((_, candidate)) => format!("did you mean {}?", quote(candidate)),
        None => {
            let all: Vec<_> = known.iter().map(|candidate| quote(candidate)).collect();
            format!("write one of {}", all.join(", "))
        }
    }
}
