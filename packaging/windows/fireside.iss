; The installer, for Inno Setup 6.3 or later. installers.py defines Version, Work and Packing.

[Setup]
AppId=Fireside
AppName=Fireside
AppVersion={#Version}
; For one user, with no administrator: {autopf} is then %LOCALAPPDATA%\Programs.
PrivilegesRequired=lowest
DefaultDirName={autopf}\Fireside
DisableDirPage=yes
DisableProgramGroupPage=yes
ArchitecturesAllowed=x64compatible
ArchitecturesInstallIn64BitMode=x64compatible
MinVersion=10.0.17763
ChangesAssociations=yes
SetupIconFile={#Work}\fireside.ico
UninstallDisplayIcon={app}\firesidew.exe
Compression={#Packing}
SolidCompression=yes
WizardStyle=modern

[InstallDelete]
; An earlier version's libraries must not mix with this one's.
Type: filesandordirs; Name: "{app}\_internal"

[Files]
Source: "{#Work}\app\Fireside\*"; DestDir: "{app}"; Flags: recursesubdirs ignoreversion

[Icons]
Name: "{autoprograms}\Fireside"; Filename: "{app}\firesidew.exe"

[Registry]
Root: HKA; Subkey: "Software\Classes\.gguf\OpenWithProgids"; ValueType: string; ValueName: "Fireside.gguf"; ValueData: ""; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\Fireside.gguf"; ValueType: string; ValueData: "GGUF model"; Flags: uninsdeletekey
Root: HKA; Subkey: "Software\Classes\Fireside.gguf\Application"; ValueType: string; ValueName: "ApplicationName"; ValueData: "Fireside"
Root: HKA; Subkey: "Software\Classes\Fireside.gguf\DefaultIcon"; ValueType: string; ValueData: "{app}\firesidew.exe,0"
Root: HKA; Subkey: "Software\Classes\Fireside.gguf\shell\open\command"; ValueType: string; ValueData: """{app}\firesidew.exe"" ""%1"""

[Run]
Filename: "{app}\firesidew.exe"; Description: "Open Fireside"; Flags: nowait postinstall skipifsilent
