<capabilities>
  <host>
    <cpu>
      <arch>x86_64</arch>
      <feature name='avx2'/>
    </cpu>
    <topology>
      <cells num='2'>
        <cell id='0'>
          <memory unit='KiB'>16777216</memory>
          <pages unit='KiB' size='4'>3145728</pages>
          <pages unit='KiB' size='2048'>2048</pages>
          <cpus num='2'><cpu id='0'/><cpu id='1'/></cpus>
        </cell>
        <cell id='1'>
          <memory unit='KiB'>16777216</memory>
          <pages unit='KiB' size='4'>3145728</pages>
          <pages unit='KiB' size='2048'>2048</pages>
          <cpus num='2'><cpu id='2'/><cpu id='3'/></cpus>
        </cell>
      </cells>
    </topology>
  </host>
</capabilities>
