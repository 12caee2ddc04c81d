//! What a skill's author can do about an output that is not JSON.

use crate::base::json::Flaw;

pub fn output_advice(flaw: Flaw) -> &'static str {
    match flaw {
        Flaw::Blank => {
            "Have it print one JSON document on stdout, even if that is only {}. For a program that prints none, set \
             output.format = \"text\" in its manifest."
        }
        Flaw::NotUtf8 => {
            "Have it print UTF-8. Binary data belongs in a file in $SKILL_OUT, which comes back with the result."
        }
        Flaw::PlainText => {
            "If this text is its answer, set output.format = \"text\" in its manifest. If it is a log, print it on \
             stderr, and one JSON document on stdout."
        }
        Flaw::TextBefore => {
            "There is other text before the JSON. Print logs and banners on stderr, and only the JSON on stdout."
        }
        Flaw::TextAfter => {
            "There is other text after the JSON. Print that on stderr, and only the JSON on stdout."
        }
        Flaw::SeveralDocuments => {
            "It printed several JSON documents. Print them as one array, as `jq -s .` does, and any that are logs on \
             stderr."
        }
        Flaw::CutOff => {
            "The JSON stops before its end. Have the program finish writing before it exits: in Node, set \
             process.exitCode in place of calling process.exit(). If it failed halfway, its stderr may say why."
        }
        Flaw::NotFinite => "JSON has no NaN or Infinity. Print null or a string in their place.",
        Flaw::PythonLiteral => {
            "JSON has double quotes, true, false and null. In Python, write print(json.dumps(value)), and not \
             print(value)."
        }
        Flaw::Syntax => {
            "Have a JSON library write the output, such as json.dumps in Python, JSON.stringify in Node, or jq in a \
             shell."
        }
        Flaw::HalfCharacter => {
            "A string was cut inside a character such as an emoji, or came from bytes that are not UTF-8. Mend it with \
             text.toWellFormed() in Node, or text.encode(errors=\"replace\").decode() in Python."
        }
        Flaw::Key => "Give that key another name, or leave it out.",
        Flaw::HugeNumber => "Print that number as a string.",
        Flaw::TooLarge => {
            "Write that document to a file in $SKILL_OUT, which comes back with the result, and print a small one."
        }
    }
}
