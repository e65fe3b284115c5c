//! One mistake gives one message, at the user's token, that says what to write.

#[test]
fn each_mistake_is_explained() {
    trybuild::TestCases::new().compile_fail("cases/*.rs");
}
