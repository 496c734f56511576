# The bundled Pendulum policy in three places. Each target builds into build/; docs/c.md lists the tools.
POLICYRUNNER ?= policyrunner
# Only for the example's own physics: policy.c needs no option to be exact.
CFLAGS = -O2 -Wall -Wextra -Werror -ffp-contract=off -DPOLICY_SELF_TEST -Ibuild
SHARED = pendulum.c build/policy.c

.PHONY: run cortex-m4 web

run: build/swing  ## On this machine
	$<

cortex-m4: build/swing.elf  ## On an emulated Cortex-M4F board, which prints through the debugger's channel
	qemu-system-arm -machine mps2-an386 -display none -semihosting -kernel $<

web: build/swing.html  ## In a page
	@echo "Open $(abspath $<) in a browser."

build/policy.c: ../policies/pendulum.onnx
	mkdir -p build
	$(POLICYRUNNER) pack $< --env Pendulum-v1 -o $@

build/swing: main.c $(SHARED)
	$(CC) $(CFLAGS) $^ -o $@ -lm

build/swing.elf: cortex-m4.c main.c $(SHARED)
	arm-none-eabi-gcc $(CFLAGS) -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 \
		--specs=rdimon.specs -Wl,--section-start=.vectors=0 $^ -o $@ -lm

build/swing.wasm: web.c $(SHARED)
	clang --target=wasm32-wasi $(CFLAGS) -nostartfiles -Wl,--no-entry,--strip-all $^ -o $@

# With the module inside it, the page needs no server.
build/swing.html: web.html build/swing.wasm
	{ sed '/^MODULE$$/,$$d' $<; base64 < build/swing.wasm; sed '1,/^MODULE$$/d' $<; } > $@
