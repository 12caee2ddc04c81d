/* The linker script of the gateway's build. See small.toml. */

/* Nothing unwinds in that build, but the standard library and the C libraries come with their tables. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT BEFORE .text;
