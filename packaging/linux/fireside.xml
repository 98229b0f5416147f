<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-gguf">
    <comment>GGUF model</comment>
    <icon name="fireside"/>
    <glob pattern="*.gguf"/>
    <magic>
      <match type="string" offset="0" value="GGUF"/>
    </magic>
  </mime-type>
</mime-info>
