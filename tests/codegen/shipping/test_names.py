"""Users' names and text stay names and text in C."""

from scanfold.codegen.shipping.names import comment, identifiers, module_name, stem


def test_any_name_becomes_a_plain_identifier():
    names = ["softmax", "Δt", "naïve", "_private__one", "2fast", "和", "../up", ""]
    assert list(map(stem, names)) == ["softmax", "Delta_t", "naive", "private_one", "n2fast", "u548c", "up", "n"]


def test_a_module_hides_no_system_header():
    assert [module_name("signal"), module_name("signals")] == ["signal_kernel", "signals"]


def test_keywords_macros_and_duplicates_are_stepped_around():
    names = ["A", "float", "NULL", "I", "size_t", "stream", "é", "e", "e_"]
    expected = ["A", "float_", "NULL_", "I_", "size_t_", "stream_", "e", "e_", "e_2"]
    assert identifiers(names, taken=["stream"]) == expected


def test_no_text_leaves_its_comment():
    lines = comment("a */ b\\\r\n#error\rint x;\u2028\u202e\0 ??/").splitlines()
    assert lines == ["// a */ b\\ //", "// #error\\rint x;\\u2028\\u202e\\x00 ??/ //"]
