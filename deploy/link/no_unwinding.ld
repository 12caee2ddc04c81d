/* Nothing unwinds in the gateway's build, but the standard library and the C libraries come with their tables. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.gcc_except_table*) } } INSERT BEFORE .text;
