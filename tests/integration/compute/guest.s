# A whole guest in an x86 boot sector. It prints "booted" and then every readable byte of its
# second virtio disk on its serial port. It powers off at the power button or at a key.
        .intel_syntax noprefix
        .code16
        .set QUEUE, 0x8000              # the descriptors; the two rings follow, a page apart
        .set SCRATCH, 0xb000

        xor ax, ax
        mov ds, ax
        mov es, ax
        mov ss, ax
        mov sp, 0x7c00
        cld
        mov di, QUEUE
        mov cx, 0x2000
        rep stosw

        mov di, 48                      # Copy the BIOS about, so that a migration has 3 MiB to send.
fill:   mov ax, 0x8700
        mov cx, 0x8000
        mov si, offset gdt
        int 0x15
        inc byte ptr [copy_to]
        dec di
        jnz fill

        mov si, offset banner
1:      lodsb
        call print
        cmp al, 10
        jne 1b

        mov ax, 0xb102                  # Find the disk with the PCI BIOS.
        mov cx, 0x1001
        mov dx, 0x1af4
        mov si, 1
        int 0x1a
        jc idle
        mov ax, 0xb10b                  # Allow it I/O and DMA.
        mov di, 4
        mov cl, 7
        int 0x1a
        mov ax, 0xb109
        mov di, 0x10
        int 0x1a
        and cx, 0xfffc
        mov bp, cx                      # the ports of legacy virtio

        lea dx, [bp + 18]               # Reset it, and give it a queue.
        mov al, 0
        out dx, al
        mov al, 3
        out dx, al
        lea dx, [bp + 8]
        mov eax, QUEUE >> 12
        out dx, eax
        lea dx, [bp + 18]
        mov al, 7
        out dx, al
        lea dx, [bp + 20]               # its size in sectors
        in eax, dx
        mov bx, ax
        shl eax, 9
        mov [length], eax
        mov si, offset request
        mov di, QUEUE
        mov cx, 24
        rep movsw
        mov dword ptr [QUEUE + 0x1000], 0x10001 # one request, and no interrupt
        lea dx, [bp + 16]
        xor ax, ax
        out dx, ax
1:      cmp word ptr [QUEUE + 0x2002], 0
        je 1b

        mov di, 0x1000
sector: mov ds, di
        xor si, si
1:      lodsb
        call print
        cmp si, 512
        jne 1b
        add di, 32
        dec bx
        jnz sector

idle:   sti
        mov dx, 0x602                   # Enable the power button's event.
        mov ax, 0x100
        out dx, ax
1:      hlt
        mov ah, 1
        int 0x16
        jnz off
        mov dx, 0x600
        in ax, dx
        test ah, 1
        jz 1b
off:    mov dx, 0x604
        mov ax, 0x2000
        out dx, ax
        hlt

print:  cmp al, 10
        je 1f
        cmp al, 32
        jl 3f
1:      push ax
        mov dx, 0x3fd
2:      in al, dx
        test al, 0x20
        jz 2b
        pop ax
        mov dx, 0x3f8
        out dx, al
3:      ret

banner: .ascii "booted\n"
request:                                # Read from sector 0 to address 0x10000.
        .long SCRATCH, 0, 16, 0x10001
        .long 0x10000, 0
length: .long 0, 0x20003
        .long SCRATCH + 16, 0, 1, 2
gdt:    .fill 16
        .byte 0xff, 0xff, 0, 0, 0x0f, 0x93, 0, 0
        .byte 0xff, 0xff, 0, 0
copy_to: .byte 0x20, 0x93, 0, 0
        .fill 16
